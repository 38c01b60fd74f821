import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { Readable, Writable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox } from "cloche";

import { eventually, MIB, sandboxFor } from "./support.mjs";

const sandbox = await Sandbox.create();
after(() => sandbox.close());

const noise = Array.from({ length: 40 }, (_, index) => randomBytes(index * 15_013));
const digest = createHash("sha256").update(Buffer.concat(noise)).digest("hex");

test("a timer keeps ticking during a call", async () => {
  let ticks = 0;
  const timer = setInterval(() => ticks++, 5);
  await sandbox.exec(["sleep", "0.5"]);
  clearInterval(timer);
  assert.ok(ticks >= 10, `${ticks} ticks`);
});

test("and while a reader is so slow that it never has to wait", async () => {
  let [chunks, hasFired] = [0, false];
  const running = await sandbox.spawn(["cat", "/dev/zero"]);
  await sleep(200);
  setTimeout(() => (hasFired = true), 1);
  for await (const { data } of running) {
    assert.ok(data.length > 0 && ++chunks < 10, "the timer starves");
    if (hasFired) break;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 50);
  }
  await running.close();
});

test("stdin takes a Node stream, a web stream, and writes that nobody awaits", async () => {
  for (const feed of [
    (running) => pipeline(Readable.from(noise), running.stdin),
    (running) => ReadableStream.from(noise).pipeTo(Writable.toWeb(running.stdin)),
    (running) => Promise.all([...noise.map((piece) => running.write(piece)), running.closeStdin()]),
  ]) {
    const running = await sandbox.spawn(["sha256sum"], { stdinPiped: true });
    await feed(running);
    assert.equal((await running.output()).stdout, `${digest}  -\n`);
  }
});

test("a write that nothing can read says what to do", async () => {
  const running = await sandbox.spawn(["sleep", "9"]);
  await assert.rejects(running.write("a"), { code: "closed", hint: /stdinPiped/ });
  await assert.rejects(pipeline(["a"], running.stdin), { code: "closed" });
});

test("a file goes in and out as a stream", async () => {
  await pipeline(ReadableStream.from(noise), sandbox.files.writer("/tmp/noise"));
  assert.match((await sandbox.exec(["sha256sum", "/tmp/noise"])).stdout, new RegExp(digest));
  const viaWeb = await new Response(ReadableStream.from(sandbox.files.reader("/tmp/noise"))).arrayBuffer();
  const viaNode = await buffer(Readable.from(sandbox.files.reader("/tmp/noise")));
  for (const read of [Buffer.from(viaWeb), viaNode]) assert.ok(read.equals(Buffer.concat(noise)));
});

test("a writer fails with the guest's error, however much there is to write", async () => {
  for (const source of [[], noise]) {
    await assert.rejects(pipeline(source, sandbox.files.writer("/usr/read-only")), { code: "file_failed" });
  }
});

test("output that is not read holds the command up, and memory stays bounded", async () => {
  const [before, size] = [process.memoryUsage.rss(), 300 * MIB];
  const running = await sandbox.spawn(["head", "-c", String(size), "/dev/zero"]);
  await sleep(1000);
  assert.ok(await running.isRunning());
  assert.ok(process.memoryUsage.rss() - before < 32 * MIB);
  let [total, peak] = [0, 0];
  for await (const { data } of running) {
    total += data.length;
    peak = Math.max(peak, process.memoryUsage.rss() - before);
  }
  assert.equal(total, size);
  assert.ok(peak < 200 * MIB, `it grew by ${peak / MIB} MiB`);
});

test("closing the sandbox ends a command that is held up so", async (t) => {
  const own = await sandboxFor(t);
  const running = await own.spawn(["cat", "/dev/zero"]);
  await sleep(500);
  await own.close();
  await assert.rejects(running.wait({ signal: AbortSignal.timeout(30_000) }), { code: "closed" });
});

test("input that is not read holds its source up", async () => {
  await sandbox.exec(["mkfifo", "/tmp/unread"]);
  const running = await sandbox.spawn(["sleep", "999"], { stdinPiped: true });
  for (const sink of [running.stdin, sandbox.files.writer("/tmp/unread")]) {
    let taken = 0;
    const source = function* () {
      for (; taken < 64; taken++) yield Buffer.alloc(MIB);
    };
    const piped = assert.rejects(pipeline(source, sink), /enough/);
    await sleep(500);
    assert.ok(taken < 16, `${taken} MiB were taken`);
    sink.destroy(new Error("enough"));
    await piped;
  }
});

test("a break loses no output, and closing a process ends a loop over it", async () => {
  const running = await sandbox.spawn(["cat"], { stdinPiped: true });
  for (const word of ["one", "two"]) {
    await running.write(word);
    for await (const chunk of running) {
      assert.deepEqual(chunk, { channel: "stdout", data: Buffer.from(word) });
      break;
    }
  }
  const pending = running.chunks().next();
  await running[Symbol.asyncDispose]();
  assert.ok((await pending).done);
});

test("decisions begin at the call, come in order, and end with the sandbox or when closed", async (t) => {
  const own = await sandboxFor(t);
  const [all, closed, hosts] = [own.decisions(), own.decisions(), []];
  const pending = closed.next();
  await closed.close();
  assert.ok((await pending).done);
  await own.exec(["curl", "-s", "http://one.test", "http://two.test"]);
  const reading = (async () => {
    for await (const { host } of all) hosts.push(host);
  })();
  await eventually("both arrive", () => hosts.includes("two.test"));
  await own.close();
  await reading;
  assert.deepEqual([...new Set(hosts)], ["one.test", "two.test"]);
});
