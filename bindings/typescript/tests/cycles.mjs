// Creates and closes over 1,000 sandboxes, and prints what this process holds along the way.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";

import { Sandbox } from "cloche";

import { collectGarbage, descendants } from "./support.mjs";

const TASKS = 8;

async function cycles(count, kept = []) {
  const task = async () => {
    while (count-- > 0) {
      const sandbox = await Sandbox.create({ signal: new AbortController().signal });
      if (count % 10 === 0) {
        sandbox.decisions();
        await sandbox.spawn(["sleep", "999"]);
        assert.ok((await sandbox.exec(["true"])).success);
      }
      await sandbox.close();
      kept.push(sandbox);
    }
  };
  await Promise.all(Array.from({ length: TASKS }, task));
}

async function usage() {
  await collectGarbage();
  return {
    descriptors: readdirSync("/proc/self/fd").length,
    processes: descendants(),
    ...process.memoryUsage(),
  };
}

await cycles(TASKS);
const first = await usage();
const kept = [];
await cycles(300, kept);
const holding = await usage();
kept.length = 0;
const warm = await usage();
// In batches: what waits for the collector raises malloc's high-water mark, and is no leak.
for (let batch = 0; batch < 7; batch++) {
  await cycles(100);
  await collectGarbage();
}
console.log(JSON.stringify({ first, holding, warm, last: await usage() }));
