// Its paths begin at the checkout's root, where `check lint` runs it.

import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  js.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    rules: { eqeqeq: ["error", "smart"], "prefer-const": "error" },
  },
  { files: ["core/**/*.js"], languageOptions: { sourceType: "commonjs" } },
  // The examples get their types from the package, so `check test` is what compiles them.
  { files: ["**/*.{ts,mts,cts}"], extends: [typescript.configs.strict] },
  {
    files: ["bindings/typescript/src/**/*.{ts,mts}"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: { "@typescript-eslint/no-confusing-void-expression": "off" },
  },
);
