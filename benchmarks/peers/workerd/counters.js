// The peer of stages/keyed_counter.c and stages/stored_counter.c: a Durable Object for each key.
// The objects are called by RPC, which is quicker than passing the request on with fetch().
import { DurableObject } from "cloudflare:workers";

export class KeyedCounter extends DurableObject {
  count = 0;

  increment() {
    return ++this.count;
  }
}

export class StoredCounter extends DurableObject {
  count = this.ctx.storage.kv.get("count") ?? 0;

  // The object's output gate holds the result back until the write is on disk.
  increment() {
    this.ctx.storage.kv.put("count", ++this.count);
    return this.count;
  }
}

export default {
  async fetch(request, env) {
    const key = request.url.slice(request.url.lastIndexOf("/") + 1);
    return new Response(`${await env.COUNTERS.getByName(key).increment()}\n`);
  },
};
