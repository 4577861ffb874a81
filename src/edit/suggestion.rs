//! Suggests a correction for a mistyped name.

/// The candidate most similar to `input`, if it is close enough to suggest a typo.
pub fn find_closest_match<'a>(
    input: &str,
    candidates: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let input = input.to_lowercase();
    candidates
        .filter(|candidate| candidate.len() <= 255)
        .map(|name| (strsim::normalized_damerau_levenshtein(&input, &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
