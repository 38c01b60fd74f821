// Takes a method's arguments to an operation, and that to its result.

import * as signatures from "./generated/signatures.js";
import type { CallOptions, Progress, ProgressOptions } from "./generated/types.js";
import { Operation, type Target } from "./operation.js";
import { decode, encode, invalid, type Signature } from "./wire.js";

export type { Target };

export async function call<T>(
  signature: Signature,
  target: Target | null,
  values: readonly unknown[],
  options: ProgressOptions | undefined,
): Promise<T> {
  const operation = await start(signature, target, values, options);
  try {
    return (await finish(operation, options)) as T;
  } finally {
    operation.cancel();
  }
}

/** Runs one that owns what it makes, and gives it with its result. The signal covers only this. */
export async function open<T>(
  signature: Signature,
  target: Target | null,
  values: readonly unknown[],
  options: ProgressOptions | undefined,
): Promise<[Operation, T]> {
  const owner = await start(signature, target, values, options);
  try {
    const result = (await finish(owner, options)) as T;
    options?.signal?.throwIfAborted();
    owner.detach();
    return [owner, result];
  } catch (error) {
    owner.cancel();
    throw error;
  }
}

export async function start(
  signature: Signature,
  target: Target | null,
  values: readonly unknown[],
  options: ProgressOptions | undefined,
): Promise<Operation> {
  const [request, signal] = [encode(signature, values, options), signalOf(options)];
  if (signature.hasProgress && options?.onProgress != null && typeof options.onProgress !== "function") {
    throw invalid("onProgress", "a function");
  }
  if (target?.subscribing) await target.subscribing;
  return new Operation(signature, target, request, signal);
}

export async function finish(operation: Operation, options?: ProgressOptions): Promise<unknown> {
  for (;;) {
    const event = await operation.next();
    if (event.kind === "done") return operation.result(event);
    options?.onProgress?.(decode(signatures.Progress, JSON.parse(event.json), event.bytes) as Progress);
  }
}

export function signalOf(options: CallOptions | undefined): AbortSignal | undefined {
  const signal = options?.signal ?? undefined;
  // Not `instanceof`: a test environment may bring a class of its own.
  if (signal === undefined || typeof signal.throwIfAborted === "function") return signal;
  throw invalid("signal", "an AbortSignal, such as a controller's `signal`");
}
