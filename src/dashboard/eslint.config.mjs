// @ts-check
import { createRequire } from "node:module";

// `make peers` installs ESLint outside the source tree.
const require = createRequire(`${process.env.TOWPATH_PEERS}/`);

export default [
  require("@eslint/js").configs.recommended,
  // tsc knows the browser's globals, and reports unknown names.
  { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } },
];
