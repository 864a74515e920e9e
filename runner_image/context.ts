// Makes `node:vm` contexts, and puts our own code inside them.
//
// The rule of the boundary: only primitives cross it. Any object of ours would lead a script to our `Function`,
// and any object of the script's can turn a mere property read here into a call that hands it one of our arrays.
// So everything that touches a script's values lives in context/, and is compiled inside the context.
import vm from "node:vm";
import { lockDown } from "./context/lockdown.ts";

export function createContext(options: vm.CreateContextOptions = {}): vm.Context {
  // A WebAssembly module can wait on a shared memory, which blocks the runner without using CPU.
  const codeGeneration = { strings: false, wasm: false };
  const context = vm.createContext(vm.constants.DONT_CONTEXTIFY, { ...options, codeGeneration });
  inject(context, lockDown)(`${import.meta.dirname}/`);
  return context;
}

/** A copy of `code` that belongs to `context`. It may refer to nothing but its parameters and the built-ins. */
export function inject<F extends (...args: never[]) => unknown>(context: vm.Context, code: F): F {
  return vm.runInContext(`"use strict"; (${code})`, context, { filename: "flowcage:hooks" });
}
