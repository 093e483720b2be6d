// Loaded into every Node program by NODE_OPTIONS. Node's randomUUID and randomInt take their bytes
// from buffers, which a snapshot would give to every instance. These versions keep no bytes.
"use strict";

const crypto = require("crypto");
const threads = require("worker_threads");

const OPTION = `--require=${__filename}`;
const { randomFillSync } = crypto;

function replace(owner, name, wrap) {
  const original = owner && owner[name];
  if (typeof original === "function") {
    owner[name] = Object.defineProperty(wrap(original), "name", { value: original.name });
  }
}

const UNCACHED = { disableEntropyCache: true };
for (const name of ["randomUUID", "randomUUIDv7"]) {
  replace(crypto, name, (original) => (options) => {
    if (options !== undefined) original(options); // throws if the options are not valid
    return original(UNCACHED);
  });
}

if (crypto.webcrypto) {
  const { randomUUID, webcrypto } = crypto;
  const prototype = Object.getPrototypeOf(webcrypto);
  replace("randomUUID" in prototype ? prototype : webcrypto, "randomUUID", (original) => {
    return function () {
      if (this !== webcrypto) original.call(this); // throws if `this` is not valid
      return randomUUID();
    };
  });
}

const DRAW_BYTES = 6;
const DRAW_VALUES = 2 ** (8 * DRAW_BYTES);
const draw = Buffer.alloc(DRAW_BYTES);

// Rejection sampling, so that no number below `count` is likelier than another.
function uniform(count) {
  const limit = DRAW_VALUES - (DRAW_VALUES % count);
  for (;;) {
    const value = randomFillSync(draw).readUIntBE(0, DRAW_BYTES);
    if (value < limit) return value % count;
  }
}

replace(crypto, "randomInt", (original) => (first, second, third) => {
  const hasMin = second !== undefined && typeof second !== "function";
  const [min, max, callback] = hasMin ? [first, second, third] : [0, first, second];
  // Node's own function throws if an argument is not valid.
  if (hasMin) original(min, max, typeof callback === "function" ? undefined : callback);
  else original(max);
  const result = min + uniform(max - min);
  return callback ? process.nextTick(callback, undefined, result) : result;
});

// A worker that is given its own environment or arguments reads NODE_OPTIONS afresh.
threads.Worker = new Proxy(threads.Worker, {
  construct(Worker, [file, options], newTarget) {
    const env = options && (options.env || (options.execArgv && process.env));
    if (env && typeof env === "object" && !String(env.NODE_OPTIONS).includes(OPTION)) {
      options = { ...options, env: { ...env, NODE_OPTIONS: `${OPTION} ${env.NODE_OPTIONS || ""}` } };
    }
    return Reflect.construct(Worker, [file, options], newTarget);
  },
});

require("module").syncBuiltinESMExports();
