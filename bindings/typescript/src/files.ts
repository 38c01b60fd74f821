import { Writable } from "node:stream";

import { finish, start, type Target } from "./call.js";
import { FilesMethods } from "./generated/methods.js";
import * as signatures from "./generated/signatures.js";
import type { FilesReaderOptions, FilesWriterOptions } from "./generated/types.js";
import type { Operation } from "./operation.js";
import { Stream } from "./stream.js";

/** The guest's files. A relative path begins in the working directory. */
export class Files extends FilesMethods {
  readonly #target: Target;

  /** @internal */
  constructor(target: Target) {
    super(target);
    this.#target = target;
  }

  /** A file's contents, piece by piece: for `for await`, `pipeline` or `ReadableStream.from`. */
  reader(path: string, options?: FilesReaderOptions): Stream<Buffer> {
    return new Stream(start(signatures.filesReader, this.#target, [path], options), (event) => event.bytes);
  }

  /** Creates or overwrites a file. It is complete once the stream has finished, as `pipeline` waits for. */
  writer(path: string, options?: FilesWriterOptions): Writable {
    return writerOf(start(signatures.filesWriter, this.#target, [path], options));
  }
}

function writerOf(starting: Promise<Operation>): Writable {
  // It also hears of a failure or an abort while the source is silent.
  const ended = starting.then(async (operation) => {
    await operation.inBackground();
    await finish(operation);
  });
  const write = async (bytes: Buffer): Promise<void> => {
    const operation = await starting;
    if (!(await operation.write(bytes))) await finish(operation);
  };
  const end = async (): Promise<void> => {
    const operation = await starting;
    operation.closeInput();
    await finish(operation);
    operation.detach();
  };
  const writer = new Writable({
    write: (bytes: Buffer, _encoding, done) => void write(bytes).then(() => done(), done),
    final: (done) => void end().then(() => done(), done),
    destroy(error, done) {
      starting.then((operation) => operation.cancel()).catch(() => undefined);
      done(error);
    },
  });
  ended.catch((error: unknown) => writer.destroy(error as Error));
  return writer;
}
