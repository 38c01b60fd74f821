// Prints the median milliseconds of an exec, and the best MB/s of a stream.
//
//     node exec.mjs FOLDER
//
// FOLDER is a project in which the package is installed, or the package's own folder.

import { createRequire } from "node:module";
import { resolve } from "node:path";

const SIZE = 1_000_000_000;

const { Sandbox } = createRequire(resolve(process.argv[2], "package.json"))("cloche");
const sandbox = await Sandbox.create({ engine: "process" });

async function sortedMilliseconds(count, work) {
  const times = [];
  while (times.length < count) {
    const start = performance.now();
    await work();
    times.push(performance.now() - start);
  }
  return times.sort((a, b) => a - b);
}

async function exec() {
  if (!(await sandbox.exec(["/usr/bin/true"])).success) throw new Error("`true` failed");
}

async function stream() {
  let total = 0;
  for await (const { data } of await sandbox.spawn(["head", "-c", String(SIZE), "/dev/zero"])) {
    total += data.length;
  }
  if (total !== SIZE) throw new Error(`${total} of ${SIZE} bytes arrived`);
}

await sortedMilliseconds(200, exec);
const median = (await sortedMilliseconds(2000, exec))[1000];
const [best] = await sortedMilliseconds(3, stream);
await sandbox.close();
console.log(median.toFixed(3), (SIZE / 1000 / best).toFixed(0));
