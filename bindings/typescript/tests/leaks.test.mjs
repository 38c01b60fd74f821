import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";

import { MIB } from "./support.mjs";

test("1,000 sandboxes leak no descriptor, process or memory", (t) => {
  // Heaps that are free to grow would hide a leak, or look like one.
  const flags = ["--expose-gc", "--max-semi-space-size=1"];
  const env = { ...process.env, MALLOC_ARENA_MAX: "1" };
  const { first, holding, warm, last } = JSON.parse(
    execFileSync(process.execPath, [...flags, "cycles.mjs"], { env }),
  );
  // With the closed sandboxes still held, it is `close` that freed these, and not the garbage collector.
  for (const { descriptors, processes } of [holding, last]) {
    assert.deepEqual([descriptors, processes], [first.descriptors, []]);
  }
  const [heap, resident] = [last.heapUsed - warm.heapUsed, last.rss - warm.rss];
  t.diagnostic(`the last 700 added ${heap} bytes to the heap, and ${resident} to resident memory`);
  assert.ok(heap < MIB / 2 && resident < 4 * MIB);
});
