// Runs each call's code in Node's main thread. node-watcher.js, which is the first argument, talks to the
// host from another thread, as this one may be busy.
"use strict";

/**
 * @typedef {{ id: number, source?: string, valueLimit: number, errorLimit: number }} Order
 *   Without a source, it interrupts that call.
 * @typedef {[kind: string, payload: string | Uint8Array][]} Frames
 */

// The code's declarations are global, so these are the driver's own names for what it needs.
(({ Buffer, Error, Object, Promise, String, process, require, setImmediate }) => {
  const fs = require("node:fs");
  const inspector = require("node:inspector");
  const { Writable } = require("node:stream");
  const util = require("node:util");
  const { Worker } = require("node:worker_threads");

  const AsyncFunction = (async () => {}).constructor;
  const SIGNATURES = { "image/png": "89504e470d0a1a0a", "image/jpeg": "ffd8ff" };
  /** As long as `import`, so that columns stay true. */
  const IMPORT = "$mport";

  if (parseInt(process.versions.node) < 18) {
    fs.writeSync(2, `Node ${process.versions.node} is too old\n`);
    process.exit(1);
  }

  // Opened anew, the pipes are the driver's alone: the code cannot close them, or make them non-blocking.
  const requests = fs.openSync("/proc/self/fd/0", "r");
  const outputs = [1, 2].map((number) => fs.openSync(`/proc/self/fd/${number}`, fs.constants.O_WRONLY));
  fs.closeSync(0);
  fs.openSync("/dev/null", "r");
  replaceStream("stdout", 1);
  replaceStream("stderr", 2);
  // Otherwise each line queues a callback, which a busy loop never lets run.
  Object.assign(console, { _ignoreErrors: false });

  const session = new inspector.Session();
  session.connect();
  /** @type {unknown} */
  let received;
  const receiver = remoteOf((/** @type {unknown} */ value) => void (received = value));
  /** The call that awaits its answer. */
  let current = 0;

  Object.defineProperty(globalThis, IMPORT, {
    value: (/** @type {string} */ name, /** @type {ImportCallOptions} */ options) => import(name, options),
  });
  // The signal is for subprocesses.
  process.on("SIGINT", () => {});
  for (const event of ["uncaughtException", "unhandledRejection"]) {
    process.on(event, (error) => process.stderr.write(`Uncaught ${traceback(error)}\n`));
  }

  const [watcherSource] = process.argv.splice(1);
  // Otherwise `fork` would start another driver.
  process.execArgv = [];
  const watcher = new Worker(watcherSource, { eval: true, execArgv: [], workerData: { requests, outputs } });
  watcher.on("error", (error) => process.stderr.write(`${traceback(error)}\n`));
  watcher.on("exit", (status) => process.exit(status));
  watcher.on("message", (/** @type {Order} */ order) => {
    if (order.source === undefined) {
      answer(order.id, [["n", "Interrupted"], ["m", "the call was interrupted"], ["t", "Interrupted\n"]]);
    } else {
      current = order.id;
      void call(order, order.source);
    }
  });

  /**
   * @param {Order} order
   * @param {string} source
   */
  async function call({ id, valueLimit, errorLimit }, source) {
    const file = `call-${id}`;
    /** @type {Frames} */
    let frames;
    /** @type {number | undefined} */
    let syntaxLine;
    try {
      const expression = `${withImports(source)}\n//# sourceURL=${file}`;
      const { result, exceptionDetails } = await new Promise((resolve, reject) => {
        const options = { expression, replMode: true, awaitPromise: true, objectGroup: file };
        session.post("Runtime.evaluate", options, (error, reply) => (error ? reject(error) : resolve(reply)));
      }).catch(() => new Promise(() => {})); // The watcher stopped it, and its interrupt follows.
      let value = valueOf(exceptionDetails?.exception ?? result);
      session.post("Runtime.releaseObjectGroup", { objectGroup: file });
      if (exceptionDetails) {
        if (exceptionDetails.exception?.className === "SyntaxError" && !exceptionDetails.stackTrace) {
          syntaxLine = Math.min(exceptionDetails.lineNumber + 1, source.split("\n").length);
        }
        throw value;
      }
      // Code that ends with `main()` is not done until that is.
      if (util.types.isPromise(value)) value = await value;
      frames = id === current ? describeValue(value, valueLimit) : [];
    } catch (error) {
      frames = describeError(error, file, syntaxLine, errorLimit);
    }
    // One more turn, so that a stray rejection is printed in the call that made it.
    setImmediate(() => answer(id, frames));
  }

  /**
   * @param {number} id
   * @param {Frames} frames
   */
  function answer(id, frames) {
    watcher.postMessage({ id, frames });
    if (id === current) current = 0;
  }

  /**
   * @param {unknown} value
   * @param {number} limit
   * @returns {Frames}
   */
  function describeValue(value, limit) {
    if (value === undefined) return [];
    // One more than the limit, so that the host sees that it was cut.
    /** @type {Frames} */
    const frames = [["v", util.inspect(value, { maxStringLength: null }).slice(0, limit + 1)]];
    if (util.types.isUint8Array(value)) {
      const start = Buffer.from(value.subarray(0, 8)).toString("hex");
      const known = Object.entries(SIGNATURES).find(([, signature]) => start.startsWith(signature));
      if (known) frames.push(["i", known[0]], ["d", value], ["e", ""]);
    }
    return frames;
  }

  /**
   * @param {unknown} error
   * @param {string} file
   * @param {number | undefined} syntaxLine Source that does not parse has no stack to tell it.
   * @param {number} limit
   * @returns {Frames}
   */
  function describeError(error, file, syntaxLine, limit) {
    const texts = { n: "Error", m: "", t: traceback(error), l: "" };
    try {
      const isError = error instanceof Error || util.types.isNativeError(error);
      if (isError) texts.n = String(error.name === "Error" ? error.constructor.name : error.name);
      texts.m = isError ? String(error.message) : typeof error === "string" ? error : texts.t;
    } catch {
      // Its getters throw, and the traceback is all that can be said.
    }
    texts.l = String(texts.t.match(`\\n +at .*\\b${file}:(\\d+):`)?.[1] ?? syntaxLine ?? "");
    return Object.entries(texts).map(([kind, text]) => [kind, text.slice(0, limit + 1)]);
  }

  /**
   * An error as Node prints it, without the frames that led to the code.
   * @param {unknown} error
   * @returns {string}
   */
  function traceback(error) {
    try {
      return util
        .inspect(error)
        .replace(/\n +at .*\bnode:inspector:.*?(\n +at .*?)*(?=( \{|,)?(\n(?! +at )|$))/g, "")
        .replace(/\n +at .*(\[eval\]|node:internal\/per_context\/messageport):\d+:\d+\)?/g, "");
    } catch {
      return "an error that cannot be printed";
    }
  }

  /**
   * What the inspector evaluates has no `import()`, so it gets the driver's. `enum` is as good as `import`
   * in a string, a comment or a property's name, and nowhere else: so the parser tells which to replace.
   * @param {string} source
   * @returns {string}
   */
  function withImports(source) {
    const parses = (/** @type {string} */ text) => {
      try {
        return !!AsyncFunction(text);
      } catch {
        return false;
      }
    };
    return source.replace(/\bimport(?=\s*\()/g, (word, at) =>
      parses(`${source.slice(0, at)}enum${source.slice(at + word.length)}`) ? word : IMPORT,
    );
  }

  /**
   * @param {Function} value
   * @returns {string | undefined} The inspector's name for it.
   */
  function remoteOf(value) {
    let objectId;
    Object.defineProperty(globalThis, "remote", { value, configurable: true });
    session.post("Runtime.evaluate", { expression: "remote" }, (_, reply) => (objectId = reply.result.objectId));
    Reflect.deleteProperty(globalThis, "remote");
    return objectId;
  }

  /**
   * @param {import("node:inspector").Runtime.RemoteObject} remote
   * @returns {unknown} The value that the inspector describes.
   */
  function valueOf({ objectId, unserializableValue, value }) {
    session.post("Runtime.callFunctionOn", {
      objectId: receiver,
      functionDeclaration: "function (value) { this(value); }",
      arguments: [{ objectId, unserializableValue, value }],
    });
    const taken = received;
    received = undefined;
    return taken;
  }

  /**
   * Node's own stream queues what the pipe has no room for, and stays stuck if code is stopped in the
   * middle of a write. This one writes at once, and has no state.
   * @param {string} name
   * @param {number} fd
   */
  function replaceStream(name, fd) {
    const stream = Object.assign(new Writable(), {
      fd,
      /**
       * @param {string | Uint8Array} chunk
       * @param {...any} rest An encoding, a callback, or both.
       */
      write(chunk, ...rest) {
        const bytes = typeof chunk === "string" ? Buffer.from(chunk, rest.find(Buffer.isEncoding)) : chunk;
        if (!util.types.isUint8Array(bytes)) throw new TypeError(`${name} takes a string or a Buffer`);
        for (let done = 0; done < bytes.length; ) done += fs.writeSync(outputs[fd - 1], bytes, done);
        const callback = rest.at(-1);
        if (typeof callback === "function") process.nextTick(callback);
        return true;
      },
      /** @param {...any} rest */
      end(...rest) {
        if (typeof rest.at(-1) === "function") stream.once("finish", rest.pop());
        if (rest[0]) stream.write(rest.shift(), ...rest);
        // It stays open, but `pipeline` waits for these.
        process.nextTick(() => ["finish", "close"].forEach((event) => stream.emit(event)));
        return stream;
      },
    });
    Object.defineProperty(process, name, { value: stream, configurable: true, enumerable: true });
  }
})(globalThis);
