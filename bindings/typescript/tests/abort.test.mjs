import assert from "node:assert/strict";
import { getEventListeners, once } from "node:events";
import { existsSync } from "node:fs";
import { PassThrough } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox, volumes } from "cloche";

import { descendants, eventually, folder, MIB } from "./support.mjs";

const sandbox = await Sandbox.create();
after(() => sandbox.close());

const reason = new Error("no longer wanted");
const isReason = (error) => error === reason;
const exists = async (path) => (await sandbox.exec(["test", "-e", path])).success;
const holding = (lock) => ["flock", lock, "sh", "-c", `touch ${lock}.held; sleep 999`];
const isFreed = async (lock) => (await sandbox.exec(["flock", "-w", "60", lock, "true"])).success;

async function assertAborts(call, hasBegun = () => sleep(100)) {
  const controller = new AbortController();
  const rejected = assert.rejects(call({ signal: controller.signal }), isReason);
  await hasBegun();
  controller.abort(reason);
  await rejected;
  assert.deepEqual(getEventListeners(controller.signal, "abort"), []);
}

test("a signal that has fired starts nothing", async () => {
  const [options, before] = [{ signal: AbortSignal.abort(reason) }, descendants()];
  await assert.rejects(Sandbox.create(options), isReason);
  await assert.rejects(volumes.create("never", options), isReason);
  await assert.rejects(sandbox.exec(["touch", "/tmp/never"], options), isReason);
  await assert.rejects(sandbox.spawn(["touch", "/tmp/never"], options), isReason);
  await assert.rejects(sandbox.files.write("/tmp/never", "a", options), isReason);
  await assert.rejects(pipeline(["a"], sandbox.files.writer("/tmp/never", options)), isReason);
  await assert.rejects(sandbox.files.reader("/usr/bin/sh", options).next(), isReason);
  await assert.rejects(sandbox.decisions(options).next(), isReason);
  assert.deepEqual([descendants(), await volumes.list(), await exists("/tmp/never")], [before, [], false]);
});

test("create, while it waits for a secret", async () => {
  const begun = `${folder()}/begun`;
  const secrets = [{ name: "KEY", hosts: ["api.test"], command: ["sh", "-c", `touch ${begun}; sleep 1`] }];
  await assertAborts(
    (options) => Sandbox.create({ secrets, ...options }),
    () => eventually("the command runs", () => existsSync(begun)),
  );
});

test("create, at any moment, leaves no process", async () => {
  const ours = descendants();
  for (let delay = 0; delay < 40; delay += 2) {
    const signal = AbortSignal.timeout(delay);
    await Sandbox.create({ signal }).then(
      (made) => made.close(),
      (error) => assert.equal(error, signal.reason),
    );
  }
  await eventually("they are gone", () => descendants().every((pid) => ours.includes(pid)));
});

test("create's signal has no hold on the sandbox", async () => {
  const controller = new AbortController();
  const made = await Sandbox.create({ signal: controller.signal });
  controller.abort();
  assert.ok((await made.exec(["true"])).success);
  await made.close();
});

test("exec kills its command", async () => {
  await assertAborts(
    (options) => sandbox.exec(holding("/tmp/exec"), options),
    () => eventually("it runs", () => exists("/tmp/exec.held")),
  );
  assert.ok(await isFreed("/tmp/exec"));
});

test("many calls share one listener, so Node warns of no leak", async () => {
  const controller = new AbortController();
  const options = { signal: controller.signal };
  const calls = Array.from({ length: 20 }, () =>
    assert.rejects(sandbox.exec(["sleep", "99"], options), isReason),
  );
  await sandbox.exec(["true"], options);
  assert.equal(getEventListeners(controller.signal, "abort").length, 1);
  controller.abort(reason);
  await Promise.all(calls);
});

test("spawn's signal kills the command, and is the reason that its calls give", async () => {
  const controller = new AbortController();
  const running = await sandbox.spawn(holding("/tmp/spawn"), { signal: controller.signal, stdinPiped: true });
  const pending = [running.wait(), running.chunks().next(), running.write(Buffer.alloc(32 * MIB))];
  const rejected = Promise.all(pending.map((call) => assert.rejects(call, isReason)));
  await eventually("it runs", () => exists("/tmp/spawn.held"));
  controller.abort(reason);
  await rejected;
  assert.ok(await isFreed("/tmp/spawn"));
});

test("a read, a write or a wait of a process leaves it running", async () => {
  const running = await sandbox.spawn(["sleep", "999"], { stdinPiped: true });
  await assertAborts((options) => running.chunks(options).next());
  await assertAborts((options) => running.wait(options));
  await assertAborts((options) => running.write(Buffer.alloc(32 * MIB), options));
  const stuck = assert.rejects(running.write(Buffer.alloc(32 * MIB)), { code: "closed" });
  await assertAborts((options) => running.write("behind another", options));
  await assertAborts((options) => running.closeStdin(options));
  assert.ok(await running.isRunning());
  await running.close();
  await stuck;
});

test("files and decisions", async () => {
  await sandbox.exec(["mkfifo", "/tmp/a", "/tmp/b", "/tmp/c"]);
  await assertAborts((options) => sandbox.files.read("/tmp/a", options));
  await assertAborts((options) => buffer(sandbox.files.reader("/tmp/b", options)));
  await assertAborts((options) => sandbox.files.write("/tmp/c", Buffer.alloc(8 * MIB), options));
  await assertAborts((options) => pipeline(new PassThrough(), sandbox.files.writer("/tmp/silent", options)));
  await assertAborts((options) => sandbox.decisions(options).next());
});

test("a signal that never fires keeps no listener", async () => {
  const options = { signal: new AbortController().signal };
  const listeners = () => getEventListeners(options.signal, "abort").length;
  for (const call of [
    async () => (await Sandbox.create(options)).close(options),
    () => assert.rejects(Sandbox.create({ memory: "?", ...options })),
    () => sandbox.exec(["true"], options),
    () => assert.rejects(sandbox.spawn(["no-such-program"], options)),
    async () => (await sandbox.spawn(["true"], options)).wait(options),
    async () => (await sandbox.spawn(["true"], options)).output(options),
    async () => (await sandbox.spawn(["true"], options)).chunks(options).next(),
    async () => (await sandbox.spawn(["sleep", "9"], options)).close(),
    () => pipeline(["a"], sandbox.files.writer("/tmp/file", options)),
    () => once(sandbox.files.writer("/tmp/dropped", options).destroy(), "close"),
    () => buffer(sandbox.files.reader("/tmp/file", options)),
    () => sandbox.decisions(options).close(),
  ]) {
    await call();
    assert.equal(listeners(), 0, String(call));
  }
  await sandbox.spawn(["true"], options);
  await eventually("a process that nobody asks about lets go", () => listeners() === 0);
});
