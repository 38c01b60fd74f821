// The thread that talks to the host, and stops code that keeps Node's main thread busy. See ../mod.rs for
// the protocol.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const net = require("node:net");
const { parentPort, workerData } = require("node:worker_threads");

const PIPE_BUF = 4096;
/** How long, in milliseconds, the main thread has to answer an interrupt before it is taken to be busy. */
const PATIENCE = 100;

const main = /** @type {import("node:worker_threads").MessagePort} */ (parentPort);
/** @type {{ requests: number, outputs: number[] }} */
const { requests, outputs } = workerData;
/** @type {Buffer | undefined} */
let marker;
let id = 0;
let isRunning = false;
let isStopping = false;

let unfinished = "";
new net.Socket({ fd: requests, writable: false })
  .setEncoding("utf8")
  .on("data", (/** @type {string} */ text) => {
    const lines = text.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    lines.forEach(obey);
  })
  .on("end", () => process.exit());

main.on("message", (/** @type {{ id: number, frames: [string, string | Uint8Array][] }} */ answer) => {
  if (answer.id !== id || !isRunning) return;
  isRunning = false;
  for (const [kind, payload] of answer.frames) send(kind, Buffer.from(payload), outputs[0]);
  // A stop that is still on its way would hit the next call.
  if (!isStopping) sendReady();
});

/** @param {string} line */
function obey(line) {
  if (!marker) {
    marker = Buffer.from(line, "hex");
    sendReady();
  } else if (line) {
    isRunning = true;
    main.postMessage({ ...JSON.parse(line), id: ++id });
  } else if (isRunning || isStopping) {
    const interrupted = id;
    main.postMessage({ id });
    setTimeout(() => id === interrupted && isRunning && !isStopping && stop(), PATIENCE);
  }
}

function stop() {
  isStopping = true;
  // Only for now: while a session is connected, `process.exit` waits for it.
  const session = new inspector.Session();
  session.connectToMainThread();
  session.post("Runtime.terminateExecution", () => {
    session.disconnect();
    isStopping = false;
    if (isRunning) main.postMessage({ id });
    else sendReady();
  });
}

function sendReady() {
  for (const output of outputs) send("r", Buffer.alloc(0), output);
}

/**
 * @param {string} kind
 * @param {Buffer} payload
 * @param {number} output
 */
function send(kind, payload, output) {
  const header = Buffer.concat([marker ?? Buffer.alloc(0), Buffer.from(`${kind}\0\0`)]);
  const size = PIPE_BUF - header.length;
  for (let start = 0; start < (payload.length || 1); start += size) {
    const part = payload.subarray(start, start + size);
    header.writeUInt16BE(part.length, header.length - 2);
    fs.writeSync(output, Buffer.concat([header, part]));
  }
}
