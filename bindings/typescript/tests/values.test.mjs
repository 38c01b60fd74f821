// What goes in and what comes out.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { cpSync, realpathSync, writeFileSync } from "node:fs";
import { after, test } from "node:test";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";
import { runInNewContext } from "node:vm";

import { ClocheError, images, Sandbox } from "cloche";

import { folder, MIB } from "./support.mjs";

const sandbox = await Sandbox.create();
after(() => sandbox.close());

test("random bytes come back exactly, at sizes around each boundary", async () => {
  for (const size of [0, 1, 16384, 16385, MIB, 5 * MIB + 1]) {
    const bytes = randomBytes(size);
    const output = await sandbox.exec(["tee", "/dev/stderr"], { stdin: bytes });
    assert.ok(output.stdoutBytes.equals(bytes) && output.stderrBytes.equals(bytes), `${size} bytes`);
    assert.ok({ ...output }.stdout === bytes.toString(), `${size} bytes as text`);
  }
});

test("a view of a buffer gives its own bytes, and a string its UTF-8", async () => {
  await sandbox.files.write("/tmp/view", new Uint8Array([1, 2, 3, 4]).subarray(1, 3));
  assert.deepEqual([...(await sandbox.files.read("/tmp/view"))], [2, 3]);
  assert.equal((await sandbox.exec(["cat"], { stdin: "\ufeffé🔔" })).stdout, "\ufeffé🔔");
});

test("the keys of a map are left as they are", async () => {
  const env = JSON.parse('{ "camelCase": "1", "snake_case": "2", "__proto__": "3", "toJSON": "4" }');
  const output = await sandbox.exec(["printenv", ...Object.keys(env)], { env: { ...env, UNSET: undefined } });
  assert.equal(output.stdout, "1\n2\n3\n4\n");
});

test("options may be inherited, or come from another realm", async () => {
  assert.equal((await sandbox.exec(["pwd"], Object.create({ cwd: "/usr" }))).stdout, "/usr\n");
  const foreign = runInNewContext("[['cat'], { stdin: new Uint8Array([65]), env: { A: 'b' } }]");
  assert.equal((await sandbox.exec(...foreign)).stdout, "A");
});

test("a duration is seconds or text, and a path a string or a URL", async () => {
  for (const timeout of [0.05, "50ms"]) assert.ok((await sandbox.exec(["sleep", "9"], { timeout })).timedOut);
  const path = `${folder()}/a b`;
  writeFileSync(path, "copied");
  await sandbox.files.copyIn(pathToFileURL(path), "/tmp/copy");
  assert.equal(await sandbox.files.readText("/tmp/copy"), "copied");
});

test("what is absent from a result is null, and no result is undefined", async () => {
  assert.equal((await sandbox.exec(["true"])).signal, null);
  assert.equal(await sandbox.files.createFolder("/tmp/made"), undefined);
});

test("nothing that is wrong is dropped, and an error spells options as TypeScript does", async () => {
  const exec = (options) => sandbox.exec(["true"], options);
  const running = await sandbox.spawn(["cat"], { stdinPiped: true });
  for (const [call, message, hint = /./] of [
    [() => exec({ outputLimt: 1 }), /no option `outputLimt`/, /`outputLimit`/],
    [() => exec({ output_limit: 1 }), /no option `output_limit`/, /`outputLimit`/],
    [() => exec({ timout: undefined }), /no option `timout`/, /`timeout`/],
    [() => exec({ terminal: { colums: 1 } }), /no option `terminal.colums`/, /`columns`/],
    [() => exec({ command: ["false"] }), /no option `command`/],
    [() => exec({ onProgress() {} }), /no option `onProgress`/],
    [() => exec({ outputLimit: -1 }), /`outputLimit`/],
    [() => exec({ outputLimit: 1n }), /`outputLimit`/],
    [() => exec({ timeout: NaN }), /`timeout`/, /finite/],
    [() => exec({ timeout: Infinity }), /`timeout`/, /finite/],
    [() => exec({ timeout: new Date(NaN) }), /`timeout`/],
    [() => exec({ user: () => "root" }), /`user`/],
    [() => exec({ user: Symbol() }), /`user`/],
    [() => exec({ env: new Map([["A", "b"]]) }), /`env`/, /fromEntries/],
    [() => exec({ env: { A: 1 } }), /`env.A`/],
    [() => exec({ stdin: [0, 0] }), /`stdin`/],
    [() => exec({ signal: new AbortController() }), /`signal`/],
    [() => exec(new AbortController().signal), /`options`/],
    [() => sandbox.exec("ls", ["-l"]), /`options`/],
    [() => sandbox.exec("ls -l"), /`command`/, /list/],
    [() => sandbox.exec(["echo", undefined]), /`command\[1\]`/],
    [() => sandbox.exec(), /`command`/],
    [() => sandbox.files.reader("/tmp/a", { sizeLimt: 1 }).next(), /no option `sizeLimt`/],
    [() => running.write("a", { singal: 1 }), /no option `singal`/],
    [() => running.write(7), /`data`/],
    [() => images.list({ all: true }), /no option `all`/],
    [() => Sandbox.create({ deny: new Set(["a.test"]) }), /`deny`/, /array/],
    [() => Sandbox.create({ workspace: Promise.resolve(".") }), /`workspace`/],
    [() => Sandbox.create({ onProgress: true }), /`onProgress`/],
    [() => Sandbox.create(JSON.parse('{ "__proto__": {} }')), /no option `__proto__`/],
  ]) {
    await assert.rejects(
      call,
      { name: "ClocheError", code: "invalid_argument", message, hint },
      String(call),
    );
  }
});

test("no error holds a secret's value", async () => {
  for (const wrong of [{ valeu: "marigold" }, { value: ["marigold"] }, { value: Buffer.from("marigold") }]) {
    const error = await sandbox
      .addSecret({ name: "KEY", hosts: ["api.test"], ...wrong })
      .catch((error) => error);
    assert.ok(error instanceof ClocheError);
    assert.doesNotMatch(inspect(error), /marigold/);
  }
});

test("an error has its console, and a stack that leads to the caller", async () => {
  const image = folder();
  for (const path of ["/bin/sh", ...execFileSync("ldd", ["/bin/sh"]).toString().match(/\/\S+/g)]) {
    cpSync(realpathSync(path), image + path);
  }
  const failing = Sandbox.create({ image, setup: ["echo broken-step; exit 1"] });
  await assert.rejects(failing, { code: "setup_failed", console: /broken-step/ });
  async function theCaller() {
    await sandbox.exec(["no-such-program"]);
  }
  await assert.rejects(theCaller, { stack: /^ClocheError: [^]*theCaller/ });
});

test("what onProgress throws ends the call", async () => {
  const [source, thrown] = [folder(), new Error("enough")];
  writeFileSync(`${source}/file`, "contents");
  const onProgress = () => {
    throw thrown;
  };
  await assert.rejects(images.import(source, { onProgress }), (error) => error === thrown);
});
