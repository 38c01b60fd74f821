import { finish, start, type Target } from "./call.js";
import { Files } from "./files.js";
import { SandboxMethods } from "./generated/methods.js";
import * as signatures from "./generated/signatures.js";
import type { CallOptions, Decision, Options, SandboxInfo, SpawnOptions } from "./generated/types.js";
import { Process } from "./process.js";
import { Stream } from "./stream.js";
import { decode } from "./wire.js";

/**
 * A running guest. Close it, or declare it with `await using`. Otherwise it ends, and its changes are lost,
 * when it is garbage-collected or its thread ends.
 */
export class Sandbox extends SandboxMethods implements AsyncDisposable {
  /** What runs it. */
  readonly info: SandboxInfo;
  /** The guest's files. */
  readonly files: Files;
  readonly #target: Target;
  readonly #running = new Set<Process>();

  private constructor(target: Target, info: SandboxInfo) {
    super(target);
    this.#target = target;
    this.info = info;
    this.files = new Files(target);
  }

  /** Checks the options, boots the guest, and resolves once it can run commands. The signal covers only that. */
  static async create(options?: Options): Promise<Sandbox> {
    const owner = await start(signatures.create, null, [], options);
    try {
      const { target, info } = (await finish(owner, options)) as { target: string; info: SandboxInfo };
      options?.signal?.throwIfAborted();
      owner.detach();
      return new Sandbox({ id: target, owner }, info);
    } catch (error) {
      owner.cancel();
      throw error;
    }
  }

  /**
   * Starts a command, whose output is then read as it comes. The signal kills it at any time.
   * @param command The program, found on the guest's `PATH`, and its arguments. No shell is involved.
   */
  async spawn(command: readonly string[], options?: SpawnOptions): Promise<Process> {
    const owner = await start(signatures.sandboxSpawn, this.#target, [command], options);
    const { target } = JSON.parse((await owner.next()).json) as { target: string };
    return new Process({ id: target, owner }, this.#running);
  }

  /** Each line of the decision log from now on, until the sandbox ends. */
  decisions(options?: CallOptions): Stream<Decision> {
    const target = this.#target;
    const ready = start(signatures.sandboxDecisions, target, [], options).then(async (operation) => {
      await operation.next();
      return operation;
    });
    // Or the next command's first decision might come before the stream begins.
    const subscribing = (target.subscribing = Promise.allSettled([target.subscribing, ready]).then(() => {
      if (target.subscribing === subscribing) target.subscribing = undefined;
    }));
    return new Stream(
      ready,
      ({ json, bytes }) => decode(signatures.Decision, JSON.parse(json), bytes) as Decision,
    );
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
