import { open, type Target } from "./call.js";
import { PoolMethods } from "./generated/methods.js";
import * as signatures from "./generated/signatures.js";
import type { CallOptions, PoolCreateOptions } from "./generated/types.js";
import { Sandbox } from "./sandbox.js";

/** Keeps sandboxes warm, hands each out once, and makes more in the background. */
export class Pool extends PoolMethods implements AsyncDisposable {
  readonly #target: Target;

  private constructor(target: Target) {
    super(target);
    this.#target = target;
  }

  /** Starts sandboxes with these options, and resolves once `size` of them are warm. */
  static async create(size: number, options?: PoolCreateOptions): Promise<Pool> {
    const [owner, id] = await open<string>(signatures.poolCreate, null, [size], options);
    return new Pool({ id, owner });
  }

  /** A sandbox that nobody has used. It waits while none is warm; at the limit, until one is closed. */
  take(options?: CallOptions): Promise<Sandbox> {
    return Sandbox.open(signatures.poolTake, this.#target, [], options);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
