// The package as it is installed.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, readdirSync, readFileSync, statSync } from "node:fs";
import { createRequire } from "node:module";
import { test } from "node:test";

import * as imported from "cloche";

import { folder, program } from "./support.mjs";

const require = createRequire(import.meta.url);
const HOME = "node_modules/cloche";

test("import and require give the very same things", async () => {
  const required = require("cloche");
  const names = [
    "ClocheError",
    "Files",
    "Process",
    "Sandbox",
    "changes",
    "images",
    "policies",
    "secrets",
    "volumes",
  ];
  for (const name of new Set([...names, ...Object.keys(required)])) {
    assert.ok(imported[name] && imported[name] === required[name], name);
  }
  await assert.rejects(required.Sandbox.create({ memory: "?" }), imported.ClocheError);
});

test("it has the command, which finds the runtime", () => {
  assert.equal(execFileSync("node_modules/.bin/cloche", ["run", "--", "echo", "hi"]).toString(), "hi\n");
  for (const name of ["cloche", "cloche-agent"])
    assert.ok(statSync(`${HOME}/runtime/${name}`).mode & 0o100, name);
});

test("it has the licences, and neither a script nor a dependency", () => {
  assert.match(readFileSync(`${HOME}/LICENSE`, "utf8"), /Apache License/);
  assert.match(readFileSync(`${HOME}/runtime/cloche-kernel.md`, "utf8"), /GPL-2.0/);
  assert.deepEqual(readdirSync(HOME).sort(), ["LICENSE", "README.md", "lib", "package.json", "runtime"]);
  const { scripts, dependencies } = require("cloche/package.json");
  assert.deepEqual([scripts, dependencies], [undefined, undefined]);
});

test("on another platform a call names both", async () => {
  const { ended } = program(`Object.defineProperty(process, "platform", { value: "sunos" });
    await Sandbox.create().catch((error) => console.error(error.code, error.message));`);
  assert.match(
    (await ended)[2],
    /^runtime_missing this cloche package is for linux-\w+, and this machine is sunos-/,
  );
});

test("without its native module a call says what to do", async () => {
  const copy = folder();
  for (const name of ["lib", "package.json"])
    cpSync(`${HOME}/${name}`, `${copy}/${name}`, { recursive: true });
  await assert.rejects(require(copy).images.list(), { code: "runtime_missing", hint: /bundler/ });
});
