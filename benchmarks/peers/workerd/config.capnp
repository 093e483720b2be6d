# workerd's two configurations. The command line gives the socket's address and the disk's folder.
using Workerd = import "/workerd/workerd.capnp";

const modules :List(Workerd.Worker.Module) = [(name = "counters.js", esModule = embed "counters.js")];
const sockets :List(Workerd.Socket) = [(name = "http", http = (), service = "main")];
const noInternet :Workerd.Service = (name = "internet", network = (allow = []));

const keyed :Workerd.Config = (
  sockets = .sockets,
  services = [
    .noInternet,
    (name = "main", worker = (
      modules = .modules,
      compatibilityDate = "2026-12-01",
      bindings = [(name = "COUNTERS", durableObjectNamespace = "KeyedCounter")],
      # By default an object that is idle for 10 s is evicted, which would lose its count.
      durableObjectNamespaces = [
        (className = "KeyedCounter", uniqueKey = "keyed", preventEviction = true),
      ],
      durableObjectStorage = (inMemory = void),
    )),
  ],
);

const stored :Workerd.Config = (
  sockets = .sockets,
  services = [
    .noInternet,
    (name = "disk", disk = (writable = true)),
    (name = "main", worker = (
      modules = .modules,
      compatibilityDate = "2026-12-01",
      bindings = [(name = "COUNTERS", durableObjectNamespace = "StoredCounter")],
      durableObjectNamespaces = [
        (className = "StoredCounter", uniqueKey = "stored", enableSql = true),
      ],
      durableObjectStorage = (localDisk = "disk"),
    )),
  ],
);
