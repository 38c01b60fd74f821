// When a sandbox ends, and when a program does.

import assert from "node:assert/strict";
import { once } from "node:events";
import { text } from "node:stream/consumers";
import { afterEach, test } from "node:test";
import { Worker } from "node:worker_threads";

import { Sandbox } from "cloche";

import { collectGarbage, descendants, eventually, isRunning, program } from "./support.mjs";

const BUSY = `
  const sandbox = await Sandbox.create();
  const running = await sandbox.spawn(["sh", "-c", "echo up; sleep 999"], { stdinPiped: true });
  await running.chunks().next();
  running.write(Buffer.alloc(32 << 20));
  running.wait();
  sandbox.decisions().next();
  sandbox.exec(["sleep", "999"]);
  (async () => { for await (const chunk of await sandbox.spawn(["yes"])); })();`;

function worker(source) {
  const preamble = `const { Sandbox } = require("cloche"), { parentPort } = require("node:worker_threads");`;
  return new Worker(`${preamble} (async () => { ${source} })()`, { eval: true });
}

afterEach(() =>
  eventually("no process is left", async () => {
    await collectGarbage();
    return descendants().length === 0;
  }),
);

test("a pending call keeps the program running", async () => {
  const { child, ended } = program(`Sandbox.create()
    .then((sandbox) => sandbox.exec(["sh", "-c", "sleep 0.3; echo late"]))
    .then((output) => process.stdout.write(output.stdout))`);
  assert.deepEqual(await Promise.all([text(child.stdout), ended]), ["late\n", [0, null, ""]]);
});

for (const [name, source, end, ending] of [
  [
    "an idle sandbox, process or stream does not, and ends with it",
    `globalThis.sandbox = await Sandbox.create();
     globalThis.idle = [await sandbox.spawn(["sleep", "999"]), sandbox.decisions(), sandbox.files.writer("/tmp/a")];
     process.stdin.resume();`,
    (child) => child.stdin.end(),
    [0, null, ""],
  ],
  [
    "process.exit with calls pending leaves nothing",
    `${BUSY} process.stdin.resume().on("end", () => process.exit(3));`,
    (child) => child.stdin.end(),
    [3, null, ""],
  ],
  ["Ctrl-C leaves nothing", BUSY, (child) => process.kill(-child.pid, "SIGINT"), [null, "SIGINT", ""]],
  ["SIGKILL leaves nothing", BUSY, (child) => child.kill("SIGKILL"), [null, "SIGKILL", ""]],
]) {
  test(name, async () => {
    const { child, ended } = program(`${source} console.log("ready");`, { detached: true });
    await once(child.stdout, "data");
    const its = descendants(child.pid);
    assert.ok(its.length > 1);
    end(child);
    assert.deepEqual(await ended, ending);
    await eventually("its processes are gone", () => !its.some(isRunning));
  });
}

test("a program that handles Ctrl-C keeps its sandbox", async () => {
  const source = `const sandbox = await Sandbox.create(), controller = new AbortController();
    process.on("SIGINT", () => controller.abort());
    console.log("ready");
    await sandbox.exec(["sleep", "999"], { signal: controller.signal }).catch(() => {});
    process.exitCode = (await sandbox.exec(["sh", "-c", "exit 5"])).exitCode;`;
  const { child, ended } = program(source, { detached: true });
  await once(child.stdout, "data");
  process.kill(-child.pid, "SIGINT");
  assert.deepEqual(await ended, [5, null, ""]);
});

test("a forgotten sandbox ends, even with a forgotten process in it", async () => {
  await Sandbox.create().then(async (sandbox) => void (await sandbox.spawn(["sleep", "999"])));
  assert.notDeepEqual(descendants(), []);
  // `afterEach` sees it end.
});

test("but not while a call, a process, a stream or its files are in use", async () => {
  const slow = ["sh", "-c", "sleep 1; echo done"];
  const [pending, running, files, reader] = await Promise.all([
    Sandbox.create().then((sandbox) => [sandbox.exec(slow)]),
    Sandbox.create().then((sandbox) => sandbox.spawn(["cat"], { stdinPiped: true })),
    Sandbox.create().then((sandbox) => sandbox.files),
    Sandbox.create().then(async (sandbox) => {
      await sandbox.files.write("/tmp/large", Buffer.alloc(16 << 20));
      return sandbox.files.reader("/tmp/large");
    }),
  ]);
  await collectGarbage();
  await Promise.all([running.write("alive"), running.closeStdin()]);
  assert.equal((await running.output()).stdout, "alive");
  assert.equal((await files.stat("/tmp")).kind, "folder");
  assert.equal((await text(reader)).length, 16 << 20);
  assert.equal((await pending[0]).stdout, "done\n");
});

test("a background process needs no reference", async () => {
  const sandbox = await Sandbox.create();
  await sandbox.spawn(["sh", "-c", "until test -e /tmp/go; do sleep 0.05; done; touch /tmp/alive"]);
  await collectGarbage();
  await sandbox.files.write("/tmp/go", "");
  await eventually("it answers", async () => (await sandbox.exec(["test", "-e", "/tmp/alive"])).success);
  await sandbox.close();
});

test("workers have sandboxes of their own, which end with them", async () => {
  const answers = ["a", "b", "c"].map(async (word) => {
    const thread = worker(`globalThis.sandbox = await Sandbox.create();
      parentPort.postMessage((await sandbox.exec(["printf", "${word}"])).stdout);`);
    return (await Promise.all([once(thread, "message"), once(thread, "exit")])).flat();
  });
  assert.deepEqual((await Promise.all(answers)).flat(), ["a", 0, "b", 0, "c", 0]);
});

test("a worker that is terminated with calls pending takes only its own sandbox along", async () => {
  const ours = await Sandbox.create();
  for (let round = 0; round < 5; round++) {
    const thread = worker(`${BUSY} setTimeout(() => parentPort.postMessage("ready"), ${round * 10});`);
    await once(thread, "message");
    await thread.terminate();
  }
  assert.ok((await ours.exec(["true"])).success);
  await ours.close();
});

test("a program survives the end of the only thread that loaded the module", async () => {
  const inner = `require("cloche").Sandbox.create().then((sandbox) => {
    sandbox.exec(["sleep", "999"]);
    require("node:worker_threads").parentPort.postMessage("ready");
  })`;
  const { ended } = program(`import { Worker } from "node:worker_threads";
    const thread = new Worker(${JSON.stringify(inner)}, { eval: true, execArgv: [] });
    thread.once("message", () => thread.terminate().then(() => setTimeout(() => {}, 300)));`);
  assert.deepEqual(await ended, [0, null, ""]);
});
