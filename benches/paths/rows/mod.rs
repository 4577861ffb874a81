pub mod bill;
pub mod burst;
pub mod commands;
pub mod commit;
pub mod functions;
pub mod github;
pub mod safeguards;
pub mod sources;
