//! Tests the stack of infra/template.yaml without an AWS account: the built `towpath-lambda` with
//! an emulated Lambda Runtime API, moto for the services, and the real `aws` and `towpath` CLIs.

mod bad_input;
mod crashes;
mod fixture;
mod infra;
mod release;
mod rendering;
mod stack;
