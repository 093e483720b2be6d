# Prepares gdb for a sandbox of `edgectl run --debug`.
#
# A stage's first write to a page of a shared snapshot raises SIGSEGV, and the host then copies the
# page. Such a fault is an access error (code 2) in the sandbox's writable memory, which is above
# rt_control and below 4 GiB. gdb is to pass those on, and to stop at any other SIGSEGV.
handle SIGSEGV nostop noprint pass
catch signal SIGSEGV
set $control = (unsigned long)&rt_control
condition $bpnum $_siginfo.si_code != 2 || (unsigned long)$pc >= $control || (unsigned long)$_siginfo._sifields._sigfault.si_addr - $control >= 0x100000000 - $control

# An image has no paths of the machine that built it. These find edgectl's own sources in libs/,
# which the command gives as a --directory.
set substitute-path <edgectl> .
set substitute-path ./<edgectl> .
set substitute-path ./<built-in> stages
