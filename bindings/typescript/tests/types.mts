// It must compile against the package, and so must its copy as CommonJS.

import { ClocheError, type ErrorCode, images, type Options, type Output, Sandbox } from "cloche";

export async function use(signal: AbortSignal): Promise<[string, Buffer, number | null]> {
  const options: Options = {
    env: process.env,
    secrets: ["A@a.test", { name: "B", hosts: [], ttl: "1m" }],
    signal,
  };
  await using sandbox = await Sandbox.create({ ...options, onProgress: ({ step }) => step.length });
  await using running = await sandbox.spawn(["true"] as const, { timeout: 1 });
  await using decisions = sandbox.decisions();
  for await (const { data } of running) data.readUInt8();
  for await (const { secrets } of decisions) secrets.join();
  await images.import(new URL("file:///image"), { onProgress: ({ total }) => total?.toFixed() });
  // @ts-expect-error -- a command is a list
  await sandbox.exec("true");
  // @ts-expect-error -- there is no such option
  await sandbox.exec(["true"], { timout: 1 });
  // @ts-expect-error -- there is no such engine
  await Sandbox.create({ engine: "docker" });
  const output: Output = await sandbox.exec(["true"], { stdin: new Uint8Array() });
  return [output.stdout, output.stdoutBytes, output.signal];
}

export function codeOf(error: unknown): ErrorCode | undefined {
  return error instanceof ClocheError ? error.code : undefined;
}
