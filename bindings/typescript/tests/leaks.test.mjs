import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";

import { Sandbox } from "cloche";

import { collectGarbage, descendants, MIB } from "./support.mjs";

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
  return { descriptors: readdirSync("/proc/self/fd").length, ...process.memoryUsage() };
}

test("1,000 sandboxes leak no descriptor, process or memory", async (t) => {
  // Holding them shows that `close` frees these, and not the garbage collector.
  const kept = [];
  await cycles(TASKS);
  const first = await usage();
  await cycles(300, kept);
  assert.deepEqual([(await usage()).descriptors, descendants()], [first.descriptors, []]);
  kept.length = 0;

  // By now the heaps have grown to their working size.
  const before = await usage();
  await cycles(700);
  const after = await usage();
  assert.deepEqual([after.descriptors, descendants()], [first.descriptors, []]);
  const [heap, resident] = [after.heapUsed - before.heapUsed, after.rss - before.rss];
  t.diagnostic(`the last 700 added ${heap} bytes to the heap, and ${resident} to resident memory`);
  assert.ok(heap < MIB / 2 && resident < 8 * MIB);
});
