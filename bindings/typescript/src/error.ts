import type { ErrorCode } from "./generated/types.js";

/** Why a call failed. All its text is safe to print. */
export class ClocheError extends Error {
  /** The kind of failure. A later release may add codes. */
  readonly code: ErrorCode;
  /** What to do about it. */
  readonly hint: string;
  /** The end of the guest's console or of a setup step's output, where that tells more. */
  readonly console: string | null;

  constructor(code: ErrorCode, message: string, hint: string, console: string | null = null) {
    super(message);
    this.code = code;
    this.hint = hint;
    this.console = console;
  }

  static {
    this.prototype.name = "ClocheError";
  }
}
