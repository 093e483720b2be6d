const { createServer } = require("node:http");
const { networkInterfaces } = require("node:os");
const { Worker } = require("node:worker_threads");

let count = 0;
const pages = {
  "/count": () => ++count,
  // fetch parses HTTP in WebAssembly.
  "/fetch": async () => (await fetch("http://127.0.0.1:8000/count")).text(),
  "/interfaces": () => networkInterfaces().lo[0].cidr,
  "/worker": () => {
    const code = "require('node:worker_threads').parentPort.postMessage(6 * 7)";
    return new Promise((resolve) => new Worker(code, { eval: true }).on("message", resolve));
  },
};

createServer(async (request, response) => {
  if (request.url === "/echo") {
    const parts = [];
    for await (const part of request) parts.push(part);
    response.end(Buffer.concat(parts));
  } else {
    response.end(String(await pages[request.url]()));
  }
}).listen(8000);
