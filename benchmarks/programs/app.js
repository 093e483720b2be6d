// A Node server for the benchmarks: `app.js PORT`.
const http = require("node:http");

let requests = 0;
http
  .createServer((request, response) => response.end(`hello ${++requests}\n`))
  .listen(Number(process.argv[2]), () => console.log("listening"));
