/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />

import "./disposal.js";

export { ClocheError } from "./error.js";
export { Files } from "./files.js";
export * from "./generated/groups.js";
export type * from "./generated/types.js";
export { Pool } from "./pool.js";
export { type Chunk, Process } from "./process.js";
export { Sandbox } from "./sandbox.js";
export type { Stream } from "./stream.js";
