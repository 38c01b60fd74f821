// Runs a script in a sandbox that outlives this program, and is made on first use.
//
//     npx tsx long-lived.ts dev 'echo >>~/runs; wc -l <~/runs'

import { ClocheError, Sandbox, sandboxes } from "cloche";

const [name = "dev", script = "uptime"] = process.argv.slice(2);

async function findOrMake(): Promise<Sandbox> {
  try {
    await sandboxes.start(name); // This does nothing if it is running.
    return await Sandbox.connect(name);
  } catch (error) {
    if (!(error instanceof ClocheError && error.code === "sandbox_not_found")) throw error;
    return await Sandbox.create({ detach: true, name, idleTimeout: "1h" });
  }
}

await using sandbox = await findOrMake(); // Closing it only disconnects; `sandboxes.remove(name)` ends it.
process.stdout.write((await sandbox.exec(["sh", "-c", script])).stdout);
