import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readdirSync, readFileSync } from "node:fs";
import { resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox } from "cloche";

export const MIB = 1 << 20;

/** A sandbox that is closed after the test. */
export async function sandboxFor(test, options) {
  const sandbox = await Sandbox.create(options);
  test.after(() => sandbox.close());
  return sandbox;
}

/** It goes with the project that the tests run in. */
export function folder() {
  return mkdtempSync(resolve("folder-"));
}

export async function eventually(what, check) {
  const deadline = Date.now() + 60_000;
  while (!(await check())) {
    assert.ok(Date.now() < deadline, `it never came true that ${what}`);
    await sleep(20);
  }
}

/** Native objects are finalized on a later turn of the event loop. */
export async function collectGarbage() {
  for (let round = 0; round < 3; round++) {
    globalThis.gc();
    await sleep(10);
  }
}

/** The ids of all processes below this one, zombies too. */
export function descendants(pid = process.pid) {
  const all = readdirSync("/proc").filter((name) => /^\d+$/.test(name));
  const parents = all.map((id) => [Number(id), Number(status(id)[1])]);
  const below = (parent) => parents.flatMap(([id, its]) => (its === parent ? [id, ...below(id)] : []));
  return below(pid);
}

/** An orphan may stay a zombie where nothing reaps those. */
export function isRunning(pid) {
  return ![undefined, "Z"].includes(status(pid)[0]);
}

/** Runs a module that has `Sandbox` in scope. `ended` gives its status, its signal and its stderr. */
export function program(source, options) {
  const code = `import { Sandbox } from "cloche"; ${source}`;
  const child = spawn(process.execPath, ["--input-type=module", "--eval", code], options);
  let stderr = "";
  child.stderr.on("data", (text) => (stderr += text));
  return { child, ended: once(child, "close").then((how) => [...how, stderr]) };
}

function status(pid) {
  try {
    return readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1).split(" ");
  } catch {
    return [];
  }
}
