//! Changes of the version that an environment's file in Git, or its application's source, specifies.

use std::fmt;

use jiff::Timestamp;

use super::{pipeline::Env, version::Version};

#[derive(Debug)]
pub struct Deployment {
    pub before: Version,
    pub after: Version,
    /// `None` for a user's commit.
    pub promotion: Option<PromotionRef>,
    /// When the invocation began that made the write or opened its pull request. A gate that closed
    /// later may have closed after the invocation checked it.
    pub decided_at: Timestamp,
    pub written_at: Timestamp,
}

#[derive(Debug, Clone)]
pub struct PromotionRef {
    pub name: String,
    pub trigger: Trigger,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Trigger {
    Automatic,
    AutoRollback,
    /// Holds the ID of the request.
    Request(String),
}

impl Deployment {
    pub fn has_trigger(&self, trigger: &Trigger) -> bool {
        self.promotion.as_ref().is_some_and(|promotion| promotion.trigger == *trigger)
    }

    pub fn is_automatic(&self) -> bool {
        self.has_trigger(&Trigger::Automatic)
    }
}

impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "changes from {} to {} by ", self.before, self.after)?;
        match &self.promotion {
            Some(promotion) => write!(f, "{:?}", promotion.trigger),
            None => f.write_str("a user's commit"),
        }
    }
}

impl Trigger {
    /// Every request has its ID as its reason, and `autoRollback` supplies a reason of its own.
    pub fn from_reason(reason: Option<&str>) -> Self {
        match reason {
            None => Self::Automatic,
            Some(id) if id.starts_with("request ") => Self::Request(id.to_owned()),
            Some(_) => Self::AutoRollback,
        }
    }
}

impl PromotionRef {
    /// Parses the line `… as NAME, state…` for `env`, and the `Reason: …` of that entry.
    pub fn from_commit_message(message: &str, env: &Env) -> Option<Self> {
        fn parse_name(line: &str) -> Option<&str> {
            Some(line.split_once(", state ")?.0.rsplit_once(" as ")?.1)
        }
        let mut lines = message.lines();
        let name = lines.by_ref().filter_map(parse_name).find(|name| name.starts_with(env.name))?;
        let reason = lines
            .take_while(|line| parse_name(line).is_none())
            .find_map(|line| line.trim_start().strip_prefix("Reason: "));
        Some(Self { name: name.to_owned(), trigger: Trigger::from_reason(reason) })
    }
}
