#!/busybox sh
# Process 1 of the VM that lab.py boots. If a step fails, the kernel panics and QEMU exits.
# Debian's static busybox prefers its own commands to those on PATH.
set -eu

# Mounts the outer machine's files under a writable overlay in memory, makes that the root, and runs
# this script again there for the next step.
enter_root() {
    /busybox mkdir -p /proc /host /changes /new
    # The shell starts busybox's commands through /proc/self/exe.
    /busybox mount -t proc proc /proc
    for module in /modules/*; do
        insmod "$module"
    done

    share=trans=virtio,version=9p2000.L,msize=512000
    # Without the cache, every look-up of a path is a trip to the host.
    mount -t 9p -o "$share,ro,cache=loose" host /host
    layers=/host
    if [ "$(uname -m)" = aarch64 ]; then
        mkdir /arm64
        mount -t 9p -o "$share,ro,cache=loose" arm64 /arm64
        layers=/arm64:/host
    fi
    mount -t tmpfs -o mode=755 changes /changes
    mkdir /changes/upper /changes/work
    mount -t overlay -o "lowerdir=$layers,upperdir=/changes/upper,workdir=/changes/work" root /new

    mount -t proc proc /new/proc
    mount -t sysfs sysfs /new/sys
    mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
    mount -t bpf bpf /new/sys/fs/bpf
    mount -t devtmpfs devtmpfs /new/dev
    mount -t tmpfs -o mode=755 run /new/run
    mkdir -p /new/dev/pts /new/dev/shm /new/run/lab/job
    mount -t devpts devpts /new/dev/pts
    mount -t tmpfs shm /new/dev/shm
    mount -t 9p -o "$share" job /new/run/lab/job
    ln -s /proc/self/fd /new/dev/fd
    ln -s fd/0 /new/dev/stdin
    ln -s fd/1 /new/dev/stdout
    ln -s fd/2 /new/dev/stderr

    # A mere chroot would forbid user namespaces and pivot_root.
    cp /busybox /init /new/run/lab
    next=run_job
    [ ! -e /new/run/lab/job/systemd ] || next=start_systemd
    exec switch_root /new /run/lab/busybox sh /run/lab/init $next
}

# Makes systemd process 1, with the job as a service. It reads units from one folder only, so it
# starts none of the services, and mounts none of the disks, that the outer machine has.
start_systemd() {
    export SYSTEMD_UNIT_PATH=/run/systemd/system SYSTEMD_GENERATOR_PATH=/run/lab/no-generators
    mkdir -p $SYSTEMD_UNIT_PATH
    cd $SYSTEMD_UNIT_PATH
    cp /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald.socket .
    for target in sysinit basic multi-user network-online; do
        printf '[Unit]\nDefaultDependencies=no\n' >$target.target
    done
    cat >lab.service <<'END'
[Unit]
DefaultDependencies=no
Wants=systemd-journald.service
FailureAction=poweroff-immediate

[Service]
ExecStart=/run/lab/busybox sh /run/lab/init run_job
TasksMax=infinity
END
    # Without an identity, systemd would take this for a first boot and enable every unit.
    tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
    cd /
    exec /lib/systemd/systemd --unit=lab.service
}

# Runs lab.py's command, leaves its output and exit status in the job folder, and powers off.
run_job() {
    [ "$(uname -m)" = aarch64 ] || /sbin/modprobe kvm-amd
    /sbin/modprobe -a tun veth
    ip link set lo up
    if [ -e /run/lab/job/disk ]; then
        /sbin/modprobe -a virtio_blk crc32c_generic ext4
        mkdir /run/lab/disk
        mount -t ext4 /dev/vda /run/lab/disk
    fi

    # Output goes through pipes, since a command that reopens /dev/stdout would truncate a file.
    cd /run/lab
    mkfifo stdout stderr
    cat stdout >job/stdout &
    stdout_relay=$!
    cat stderr >job/stderr &
    stderr_relay=$!
    status=0
    sh job/command </dev/null >stdout 2>stderr || status=$?

    # Whatever the command left running would hold the pipes open.
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in
            1 | "$$" | "$stdout_relay" | "$stderr_relay") ;;
            *) kill -KILL "${process#/proc/}" 2>/dev/null || true ;;
        esac
    done
    wait "$stdout_relay" "$stderr_relay"
    echo "$status" >job/status
    poweroff -f
}

"${1:-enter_root}"
