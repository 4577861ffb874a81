//! CSV export of the audit log. Cell text is untrusted: any API caller controls part of it.

use jiff::Timestamp;

use super::tables::join_with_commas;
use crate::model::AuditEntry;

const FORMULA_PREFIXES: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// Characters that spreadsheets in other locales treat as cell separators, even inside quotes.
const LOCALE_SEPARATORS: [char; 2] = [';', '\t'];

pub fn format_audit_log(entries: &[AuditEntry], _: Timestamp) -> Vec<String> {
    let format_row = |entry: &AuditEntry| {
        let AuditEntry {
            id,
            at,
            actor,
            action,
            subject,
            environment,
            digests,
            reason,
            refused,
            changes,
            ..
        } = entry.clone();
        let environment = environment.map(|name| name.to_string());
        let [environment, reason, refused] =
            [environment, reason, refused].map(Option::unwrap_or_default);
        let at = format!("{at:.3}");
        let digests = digests.join(" ");
        let pull_requests = join_with_commas(&entry.pull_requests);
        let changes = changes.map_or_default(|changes| changes.to_string());
        let cells = [
            at,
            actor,
            action,
            subject,
            environment,
            digests,
            reason,
            refused,
            id,
            pull_requests,
            changes,
        ];
        cells.map(|text| escape_cell(&text)).join(",")
    };
    let header =
        "time,actor,action,subject,environment,digests,reason,refused,id,pullRequests,changes";
    [header.to_owned()].into_iter().chain(entries.iter().map(format_row)).collect()
}

/// Quotes `text`, and inserts an apostrophe before anything that could be parsed as a formula.
fn escape_cell(text: &str) -> String {
    let escape_formula = |part: &str| {
        let trimmed = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        format!("{}{part}", if trimmed.starts_with(FORMULA_PREFIXES) { "'" } else { "" })
    };
    let text: String = text.split_inclusive(LOCALE_SEPARATORS).map(escape_formula).collect();
    format!("\"{}\"", text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_cell_prevents_formula_injection() {
        for (text, expected) in [
            ("api 1.4.0-rc.1, a=b", r#""api 1.4.0-rc.1, a=b""#),
            ("=1+1", r#""'=1+1""#),
            ("  @SUM(A1)", r#""'  @SUM(A1)""#),
            ("-2", r#""'-2""#),
            ("＋1", r#""'＋1""#),
            ("\t=1", "\"\t'=1\""),
            ("a;=1;\"+2", r#""a;'=1;'""+2""#),
            ("a\",=1", r#""a"",=1""#),
        ] {
            assert_eq!(super::escape_cell(text), expected);
        }
    }
}
