//! Version constraints in Helm's dialect (Masterminds v3), where `1.2.3` is exact.

use std::{cmp::Ordering, fmt, str::FromStr};

use semver::Version;

use super::text::{InvalidValue, impl_string_serde};

/// Alternatives joined by `||`, each a list of comparisons that must all match.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Constraint {
    original: String,
    alternatives: Vec<Vec<Comparison>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Comparison {
    operator: Operator,
    /// Omitted components are zero.
    version: Version,
    /// How many of major, minor and patch were specified as numbers.
    component_count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operator {
    Equal,
    NotEqual,
    Greater,
    Less,
    GreaterOrEqual,
    LessOrEqual,
    Tilde,
    Caret,
}

/// Longer symbols come first, so the first prefix match is the complete operator.
const OPERATORS: [(&str, Operator); 12] = [
    ("!=", Operator::NotEqual),
    (">=", Operator::GreaterOrEqual),
    ("=>", Operator::GreaterOrEqual),
    ("<=", Operator::LessOrEqual),
    ("=<", Operator::LessOrEqual),
    ("~>", Operator::Tilde),
    (">", Operator::Greater),
    ("<", Operator::Less),
    ("~", Operator::Tilde),
    ("^", Operator::Caret),
    ("=", Operator::Equal),
    ("", Operator::Equal),
];

impl Constraint {
    /// A prerelease version matches only an alternative that contains a prerelease.
    pub fn matches(&self, version: &Version) -> bool {
        self.alternatives.iter().any(|comparisons| {
            let has_prerelease =
                comparisons.iter().any(|comparison| !comparison.version.pre.is_empty());
            (version.pre.is_empty() || has_prerelease)
                && comparisons.iter().all(|comparison| comparison.matches(version))
        })
    }
}

impl Comparison {
    fn matches(&self, version: &Version) -> bool {
        let get_components = |v: &Version| [v.major, v.minor, v.patch];
        let actual = get_components(version);
        let bound = get_components(&self.version);
        let has_common_prefix = |count: usize| actual[..count] == bound[..count];
        let order = version.cmp_precedence(&self.version);
        // `1.2` matches every 1.2.x, so only the specified components are compared.
        let range_order = match self.component_count {
            3 => order,
            component_count => actual[..component_count].cmp(&bound[..component_count]),
        };
        match self.operator {
            Operator::Equal => order.is_ge() && range_order == Ordering::Equal,
            Operator::NotEqual => range_order.is_ne(),
            Operator::Greater => range_order.is_gt(),
            Operator::Less => order.is_lt(),
            Operator::GreaterOrEqual => order.is_ge(),
            Operator::LessOrEqual => range_order.is_le(),
            Operator::Tilde => order.is_ge() && has_common_prefix(self.component_count.min(2)),
            Operator::Caret => {
                let first_nonzero = bound.iter().position(|&part| part > 0).unwrap_or(2);
                order.is_ge() && has_common_prefix(self.component_count.min(first_nonzero + 1))
            }
        }
    }

    fn parse(operator: Operator, text: &str) -> Option<Self> {
        let text = text.trim_prefix('v');
        let (core, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
        let components: Vec<&str> = core.split('.').collect();
        let is_wildcard = |part: &&str| matches!(*part, "x" | "X" | "*");
        let component_count = components.iter().position(is_wildcard).unwrap_or(components.len());
        if components.len() > 3 || !components[component_count..].iter().all(is_wildcard) {
            return None;
        }
        let parse_component = |index: usize| {
            if index < component_count { components[index].parse() } else { Ok(0_u64) }
        };
        let major = parse_component(0).ok()?;
        let minor = parse_component(1).ok()?;
        let patch = parse_component(2).ok()?;
        let version = format!("{major}.{minor}.{patch}{suffix}").parse().ok()?;
        Some(Self { operator, version, component_count })
    }
}

fn parse_alternative(text: &str) -> Option<Vec<Comparison>> {
    let mut tokens = text
        .split(|c: char| c == ',' || c.is_whitespace())
        .filter(|token| !token.is_empty())
        .peekable();
    let mut comparisons = Vec::new();
    while let Some(token) = tokens.next() {
        if tokens.next_if_eq(&"-").is_some() {
            comparisons.push(Comparison::parse(Operator::GreaterOrEqual, token)?);
            comparisons.push(Comparison::parse(Operator::LessOrEqual, tokens.next()?)?);
            continue;
        }
        let (operator, rest) = OPERATORS
            .iter()
            .find_map(|(symbol, operator)| Some((*operator, token.strip_prefix(symbol)?)))?;
        let version = if rest.is_empty() { tokens.next()? } else { rest };
        comparisons.push(Comparison::parse(operator, version)?);
    }
    (!comparisons.is_empty()).then_some(comparisons)
}

impl FromStr for Constraint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let alternatives = (text.len() <= 512)
            .then(|| text.split("||").map(parse_alternative).collect())
            .flatten()
            .ok_or_else(|| {
                InvalidValue::new(
                    text,
                    "a version constraint",
                    "write it like ^1.2.0, 1.x or \">=1.2 <2\"",
                )
            })?;
        Ok(Self { original: text.to_owned(), alternatives })
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.original)
    }
}

impl_string_serde!(Constraint);

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[derive(serde::Deserialize)]
    struct HelmResults {
        versions: Vec<String>,
        matches: BTreeMap<String, Vec<String>>,
    }

    #[test]
    fn matches_helm_results() {
        let helm: HelmResults =
            serde_json::from_str(include_str!("../../tests/fixtures/semver-constraints.json"))
                .unwrap();
        for (text, expected) in &helm.matches {
            let constraint: Constraint = text.parse().unwrap();
            let matches =
                |tag: &&String| constraint.matches(&tag.trim_start_matches('v').parse().unwrap());
            let actual: Vec<_> = helm.versions.iter().filter(matches).cloned().collect();
            assert_eq!(&actual, expected, "{text}");
        }
    }

    #[test]
    fn rejects_invalid_constraints() {
        for text in
            ["", "latest", ">=", "1.2.3.4", "1.x.3", "1 ||", "1.2 -", ">>1", "1..2", "^1.2.3-"]
        {
            assert!(text.parse::<Constraint>().is_err(), "{text}");
        }
    }
}
