// The examples and the types, through a user's compiler.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";

import { sandboxes } from "cloche";

import { folder } from "./support.mjs";

const run = (...args) => spawnSync(process.execPath, args, { encoding: "utf8" });

test("they compile, and the types serve both kinds of module", () => {
  copyFileSync("types.mts", "types.cts");
  const flags = [
    "--strict",
    "--target",
    "es2022",
    "--module",
    "node16",
    "--typeRoots",
    process.env.TYPE_ROOTS,
  ];
  const { status, stdout } = run(
    process.env.TSC,
    ...flags,
    "types.mts",
    "types.cts",
    "ci-task.ts",
    "long-lived.ts",
    "model-code.ts",
  );
  assert.equal(status, 0, stdout);
});

test("ci-task streams the output, shows the diff, keeps the folder and passes the status on", () => {
  const project = folder();
  writeFileSync(`${project}/notes`, "old\n");
  const { status, stdout, stderr } = run(
    "ci-task.js",
    project,
    "echo out; echo err >&2; echo new >notes; exit 3",
  );
  assert.deepEqual([status, stderr], [3, "err\n"]);
  assert.match(stdout, /^out\n[^]*-old\n\+new\n/);
  assert.equal(readFileSync(`${project}/notes`, "utf8"), "old\n");
});

test("long-lived finds its sandbox again", async () => {
  const counts = [1, 2].map(() => run("long-lived.js", "example", "echo >>~/runs; wc -l <~/runs").stdout);
  await sandboxes.remove("example");
  assert.deepEqual(counts, ["1\n", "2\n"]);
});

test("model-code uses a secret that it cannot read", () => {
  const { status, stdout, stderr } = run("model-code.js");
  assert.deepEqual([status, stderr], [0, ""]);
  assert.match(stdout, /^the code sees \S+\nthe API says 'ok'\n$/);
  assert.ok(!stdout.includes(process.env.TOKEN));
});
