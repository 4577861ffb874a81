//! Resolves a state ID or version against the available states and the history.

use super::{
    context::CommandContext,
    error::{CommandError, compute_edit_distance, reject_command, reject_with_choices},
};
use crate::{
    domain::version_selector::{MIN_ID_PREFIX_LENGTH, VersionSelector},
    engine::promotion_creation::SelectedState,
    model::{EnvironmentRecord, ErrorCode, State},
    store::keys,
};

/// Page size of the search. After a match, the rest of the page is searched for ambiguity.
const SEARCH_DEPTH: usize = 500;

#[derive(Clone, Copy)]
pub enum StateSelector<'a> {
    /// An ID, or a prefix of one.
    State(&'a str),
    /// The text of a [`VersionSelector`].
    Version(&'a str),
}

impl<'a> StateSelector<'a> {
    pub fn new(
        state: &'a Option<String>,
        version: &'a Option<String>,
    ) -> Result<Option<Self>, CommandError> {
        match (state, version) {
            (Some(_), Some(_)) => Err(reject_command(
                ErrorCode::InvalidRequest,
                "specify `state` or `version`, not both",
            )),
            _ => Ok(state.as_deref().map(Self::State).or(version.as_deref().map(Self::Version))),
        }
    }

    fn matches(self, state: &State) -> bool {
        match self {
            Self::State(id) => state.id.as_str().starts_with(id),
            Self::Version(version) => VersionSelector::parse(version).matches_state(state),
        }
    }

    fn as_str(self) -> &'a str {
        let (Self::State(text) | Self::Version(text)) = self;
        text
    }
}

struct StateSearch<'a> {
    selector: StateSelector<'a>,
    matches: Vec<SelectedState>,
    /// The newest non-matching states. The closest are suggested if nothing matches.
    non_matches: Vec<State>,
}

impl StateSearch<'_> {
    fn add_candidate(&mut self, candidate: SelectedState) {
        let id = &candidate.state.id;
        if !self.selector.matches(&candidate.state) {
            if self.non_matches.len() < SEARCH_DEPTH
                && self.non_matches.iter().all(|state| state.id != *id)
            {
                self.non_matches.push(candidate.state);
            }
        } else if let Some(existing) = self.matches.iter_mut().find(|found| found.state.id == *id) {
            if candidate.is_from_history {
                existing.is_from_history = true;
                existing.verified_in = None;
            }
        } else {
            self.matches.push(candidate);
        }
    }
}

pub fn describe_state(state: &State) -> String {
    format!(
        "{}  {}  first seen {:.0}",
        state.id.as_short(),
        state.format_summary(),
        state.first_seen
    )
}

pub async fn find_state(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    selector: StateSelector<'_>,
) -> Result<SelectedState, CommandError> {
    let mut found = find_all_states(context, record, selector).await?;
    if found.len() > 1 {
        let message = format!(
            "{} states match {:.128}; specify one by its state ID",
            found.len(),
            selector.as_str()
        );
        return Err(reject_with_choices(
            ErrorCode::Ambiguous,
            message,
            found.iter().map(|candidate| describe_state(&candidate.state)).collect(),
        ));
    }
    Ok(found.remove(0))
}

/// Returns at least one state, or an error that suggests the closest matches.
pub async fn find_all_states(
    context: &CommandContext<'_>,
    record: &EnvironmentRecord,
    selector: StateSelector<'_>,
) -> Result<Vec<SelectedState>, CommandError> {
    if matches!(selector, StateSelector::State(id) if id.len() < MIN_ID_PREFIX_LENGTH) {
        return Err(reject_command(
            ErrorCode::InvalidRequest,
            format!("`state` must have at least {MIN_ID_PREFIX_LENGTH} digits of the state ID"),
        ));
    }
    let engine = context.engine;
    let mut search = StateSearch { selector, matches: Vec::new(), non_matches: Vec::new() };
    let state_indexes = engine.get_state_indexes(record).await?;
    let history = keys::history_range(record.get_history_uid());

    // Page through both lists together, newest first, with a cursor for each.
    let mut index_cursor = Some(None::<String>);
    let mut history_cursor = Some(None::<String>);
    while search.matches.is_empty() && (index_cursor.is_some() || history_cursor.is_some()) {
        if let Some(cursor) = index_cursor {
            let page = engine
                .list_available_states(&state_indexes, cursor.as_deref(), SEARCH_DEPTH)
                .await?;
            page.items.into_iter().for_each(|entry| search.add_candidate(entry.into()));
            index_cursor = page.next.map(Some);
        }
        record
            .get_current_state()
            .into_iter()
            .for_each(|state| search.add_candidate(SelectedState::from_history(state.clone())));
        if let Some(cursor) = history_cursor {
            let page = engine.store.query_page(&history, cursor.as_deref(), SEARCH_DEPTH).await?;
            page.items.into_iter().for_each(|history_record| {
                search.add_candidate(SelectedState::from_history(history_record.value.entry.state))
            });
            history_cursor = page.next.map(Some);
        }
    }

    if !search.matches.is_empty() {
        return Ok(search.matches);
    }
    let text = selector.as_str();
    let term = VersionSelector::parse(text).terms[0];
    search.non_matches.sort_by_cached_key(|state| {
        state
            .iter_artifacts()
            .filter(|artifact| term.matches_location(&artifact.get_location()))
            .map(|artifact| compute_edit_distance(term.version, artifact.get_version()))
            .min()
            .unwrap_or(usize::MAX)
    });
    let message = format!("{text:.128} is neither available to {} nor in its history", record.name);
    Err(reject_with_choices(
        ErrorCode::NotFound,
        message,
        search.non_matches.iter().map(describe_state).collect(),
    ))
}
