// Generated from protos/runner.proto by protos/generate.py. Do not edit.

export const METHOD = "/flowcage.Dispatcher/Run";
export const VERSION = 6;
export const FRAME_ITEMS = 512;
export const CLOCK_NUMBERS = 32;
export const LOG_OVERHEAD = 64;
export const NAME_LENGTH = 4096;
export const ERROR_LENGTH = 16384;
export const LONGEST_WAIT_DAYS = 36500;
export const WAITS = 100000;
export const SCHEMA_BYTES = 262144;
export const FRAME_BYTES = 2097152;

export type Empty = Record<string, never>;

export interface HostFrame {
  items?: HostItem[];
}

export interface HostItem {
  text?: string;
  part?: Empty;
  prepare?: Prepare;
  go?: Go;
  reply?: Reply;
  ping?: Ping;
  cancel?: Empty;
  rehearse?: Empty;
  offer?: Reply;
}

export interface Prepare {
  filename?: string;
  refuseHeader?: boolean;
  limits?: RunnerLimits;
}

export interface RunnerLimits {
  syncTimeoutMs?: number;
  maxItemsPerCall?: number;
  maxValueBytes?: number;
  maxJsonValues?: number;
  maxJsonDepth?: number;
  maxLogBytes?: number;
  memoryMb?: number;
}

export interface Go {
  dialect?: Dialect;
  maxTotalAgents?: number;
  budget?: number;
  seed?: string;
  turn?: Turn;
}

export interface Dialect {
  options?: string[];
  fullSchemas?: boolean;
  lenientValues?: boolean;
  extraGlobals?: boolean;
}

export interface Turn {
  key?: string;
  readings?: number[];
}

export interface Reply {
  id?: number;
  code?: string;
  refused?: boolean;
  spent?: number;
  turn?: Turn;
  limit?: string;
}

export interface Ping {
  nonce?: number;
}

export interface RunnerFrame {
  items?: RunnerItem[];
}

export interface RunnerItem {
  text?: string;
  part?: Empty;
  prepared?: Empty;
  call?: Call;
  sleep?: Sleep;
  unsleep?: Sleep;
  load?: Load;
  phase?: Empty;
  log?: Empty;
  dropped?: Dropped;
  clock?: Turn;
  pong?: Ping;
  completed?: Completed;
  failed?: Failed;
  surplus?: Empty;
  shell?: Shell;
  ask?: Ask;
  taken?: Taken;
  tool?: Tool;
}

export interface Call {
  id?: number;
  label?: string;
  phase?: string;
  provider?: string;
  model?: string;
  schema?: string;
  effort?: string;
  agentType?: string;
  isolation?: string;
  stallMs?: number;
  disallowedTools?: string;
  thread?: string;
  timeoutMs?: number;
  cwd?: string;
}

export interface Tool {
  id?: number;
  name?: string;
  phase?: string;
  turn?: string;
}

export interface Shell {
  id?: number;
  cwd?: string;
  timeoutMs?: number;
  phase?: string;
  branch?: string;
}

export interface Ask {
  id?: number;
  schema?: string;
  timeoutMs?: number;
}

export interface Sleep {
  id?: number;
  ms?: number;
}

export interface Load {
  id?: number;
  byPath?: boolean;
}

export interface Taken {
  id?: number;
}

export interface Dropped {
  inPipeline?: boolean;
  index?: number;
  stage?: number;
}

export interface Completed {
  nothing?: boolean;
}

export interface Failed {
  code?: string;
  limit?: string;
  request?: number;
}
