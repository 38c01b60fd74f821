// Loads `native/src/lib.rs`: on the first call, so that an import never fails.

import { readFileSync } from "node:fs";
import { join } from "node:path";

import { ClocheError } from "./error.js";

export interface Event {
  readonly kind: "done" | "error" | "ready" | "progress" | "stdout" | "stderr" | "item";
  readonly json: string;
  readonly bytes: Buffer;
}

export interface Bell {
  keepAlive(isOn: boolean): void;
}

export interface NativeOperation {
  take(): Event | null;
  write(bytes: Uint8Array): "taken" | "later" | "closed";
  whenReadable(bell: Bell, ticket: number): void;
  whenWritable(bell: Bell, ticket: number): void;
  closeInput(): void;
  cancel(): void;
}

interface Native {
  VERSION: string;
  setPackagedRuntime(folder: string): void;
  Bell: new (ring: (ticket: number) => void) => Bell;
  Operation: new (name: string, target: string, json: string, bytes: Uint8Array) => NativeOperation;
}

interface Manifest {
  version: string;
  os: [string];
  cpu: [string];
}

let loaded: Native | undefined;

export function native(): Native {
  return (loaded ??= load(join(__dirname, "..")));
}

function load(root: string): Native {
  const { version, os, cpu } = loading(
    () => JSON.parse(readFileSync(join(root, "package.json"), "utf8")) as Manifest,
  );
  const [built, here] = [`${os[0]}-${cpu[0]}`, `${process.platform}-${process.arch}`];
  if (built !== here) {
    const message = `this cloche package is for ${built}, and this machine is ${here}`;
    throw new ClocheError("runtime_missing", message, `use it on ${built}, or a package built for ${here}`);
  }
  // eslint-disable-next-line @typescript-eslint/no-require-imports -- nothing else loads an addon
  const addon = loading(() => require(join(root, "runtime", "cloche.node")) as Native);
  if (addon.VERSION !== version) {
    const message = `the package is version ${version}, and its native module ${addon.VERSION}`;
    throw new ClocheError("runtime_missing", message, "install the package again");
  }
  addon.setPackagedRuntime(join(root, "runtime"));
  return addon;
}

function loading<T>(step: () => T): T {
  try {
    return step();
  } catch (error) {
    throw new ClocheError(
      "runtime_missing",
      `cloche's native module could not be loaded: ${(error as Error).message}`,
      "install the package again, on a system with glibc, and mark it as external to any bundler",
    );
  }
}
