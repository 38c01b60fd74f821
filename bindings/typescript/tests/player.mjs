// Plays the common scenario: see tests/sdk/README.md.

import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import * as cloche from "cloche";

/** Their keys are data, and keep their case. */
const MAPS = ["env", "resolve", "files", "labels"];
const camel = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const snake = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

const newest = {};

function opened(sandbox) {
  Object.assign(newest, { sandbox, files: sandbox.files });
  return sandbox.info;
}

const custom = {
  create: (options) => cloche.Sandbox.create(options).then(opened),
  connect: (name, options) => cloche.Sandbox.connect(name, options).then(opened),
  "pool.take": (options) => newest.pool.take(options).then(opened),
  "sandbox.on_approval": () => void newest.sandbox.onApproval((approval) => approval.path.slice(1)),
  async "pool.create"(size, options) {
    newest.pool = await cloche.Pool.create(size, options);
  },
  async "sandbox.attach"(name, options) {
    newest.process = await newest.sandbox.attach(name, options);
  },
  async "sandbox.spawn"(command, options) {
    newest.process = await newest.sandbox.spawn(command, options);
  },
  "sandbox.decisions"(options) {
    newest.decisions = newest.sandbox.decisions(options);
  },
  "decisions.next": async () => (await newest.decisions.next()).value,
  async "process.read_until"(text, options) {
    const read = { stdout: Buffer.alloc(0), stderr: Buffer.alloc(0) };
    for await (const { channel, data } of newest.process.chunks(options)) {
      read[channel] = Buffer.concat([read[channel], data]);
      if (text && read.stdout.includes(text)) break;
    }
    return read;
  },
  "files.reader": (path, options) => buffer(newest.files.reader(path, options)),
  "files.writer": (path, bytes, options) => pipeline([bytes], newest.files.writer(path, options)),
  // No public method leads there.
  "self_test.panic"() {
    const require = createRequire(import.meta.url);
    const { call } = require(join(dirname(require.resolve("cloche")), "call.js"));
    return call({ name: "self_test.panic", arguments: [], options: [], result: "nothing" }, null, [], {});
  },
};

function convert(value, rename, name = "") {
  if (Buffer.isBuffer(value)) return { $hex: value.toString("hex") };
  if (Array.isArray(value)) return value.map((item) => convert(item, rename));
  if (typeof value !== "object" || value === null || MAPS.includes(name)) return value ?? null;
  if ("$hex" in value) return Buffer.from(value.$hex, "hex");
  return Object.fromEntries(
    Object.entries(value).map(([key, item]) => [rename(key), convert(item, rename, key)]),
  );
}

async function play(step) {
  const [group, method = ""] = step.call.split(".");
  const [options, progress] = [convert(step.options, camel), []];
  if (["create", "images.pull", "images.import"].includes(step.call)) {
    options.onProgress = (report) => progress.push(report.step);
  }
  if ("cancel_after" in step) options.signal = AbortSignal.timeout(step.cancel_after * 1000);
  const target = newest[group] ?? cloche[group];
  const call = custom[step.call] ?? target[camel(method)].bind(target);
  try {
    return { result: convert(await call(...convert(step.arguments, camel), options), snake), progress };
  } catch (error) {
    if (error === options.signal?.reason) return { cancelled: true };
    if (!(error instanceof cloche.ClocheError)) throw error;
    return { error: { code: error.code, message: error.message, hint: error.hint } };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await play(JSON.parse(line))));
}
