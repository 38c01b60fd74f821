// Runs a command on a copy of a folder, shows what it changed, and exits as it did.
//
//     npx tsx ci-task.ts . 'make test'

import { Sandbox } from "cloche";

const [folder = ".", script = "make test"] = process.argv.slice(2);

await using sandbox = await Sandbox.create({ workspace: { path: folder, hide: [".env"] } });
const task = await sandbox.spawn(["sh", "-c", script], { timeout: "10m" });
for await (const { channel, data } of task) process[channel].write(data);
process.exitCode = (await task.wait()).exitCode;

await sandbox.close(); // This collects the changes; `sandbox.apply()` would write them to the folder.
process.stdout.write(await sandbox.diff());
