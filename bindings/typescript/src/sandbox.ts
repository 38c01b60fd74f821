import { open, start, type Target } from "./call.js";
import { Files } from "./files.js";
import { SandboxMethods } from "./generated/methods.js";
import * as signatures from "./generated/signatures.js";
import type { Approval, CallOptions, Decision, Options, Reply, SandboxInfo, SpawnOptions } from "./generated/types.js";
import { Process } from "./process.js";
import { Stream } from "./stream.js";
import { decode, type Signature } from "./wire.js";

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
  static create(options?: Options): Promise<Sandbox> {
    return Sandbox.open(signatures.create, null, [], options);
  }

  /** Connects to a detached sandbox that is running. Closing it then only disconnects. */
  static connect(name: string, options?: CallOptions): Promise<Sandbox> {
    return Sandbox.open(signatures.connect, null, [name], options);
  }

  /** @internal */
  static async open(...call: Parameters<typeof open>): Promise<Sandbox> {
    const [owner, { target, info }] = await open<{ target: string; info: SandboxInfo }>(...call);
    return new Sandbox({ id: target, owner }, info);
  }

  /**
   * Starts a command, whose output is then read as it comes. The signal kills it at any time.
   * @param command The program, found on the guest's `PATH`, and its arguments. No shell is involved.
   */
  spawn(command: readonly string[], options?: SpawnOptions): Promise<Process> {
    return this.#follow(signatures.sandboxSpawn, command, options);
  }

  /** Joins a background process of a detached sandbox. Its recent output comes first. Closing it only leaves it. */
  attach(name: string, options?: CallOptions): Promise<Process> {
    return this.#follow(signatures.sandboxAttach, name, options);
  }

  /**
   * Answers each request that waits with what `decide` gives, and resolves once the sandbox is closed. If `decide`
   * throws, that request is denied and the error is printed.
   */
  async onApproval(decide: (approval: Approval) => Reply | Promise<Reply>): Promise<void> {
    const settle = async (approval: Approval): Promise<void> => {
      try {
        await this.answer(approval.id, await decide(approval));
      } catch (error) {
        // It fails if the request no longer waits.
        await this.answer(approval.id, "deny").then(
          () => console.error(error),
          () => undefined,
        );
      }
    };
    for (let approval; (approval = await this.nextApproval()); ) void settle(approval);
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

  async #follow(signature: Signature, value: unknown, options: CallOptions | undefined): Promise<Process> {
    const owner = await start(signature, this.#target, [value], options);
    const { target } = JSON.parse((await owner.next()).json) as { target: string };
    return new Process({ id: target, owner }, this.#running);
  }
}
