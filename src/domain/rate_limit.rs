//! Commit scheduling: no delay for one promotion, batching for a burst, and GitHub's rate limits.

use jiff::{SignedDuration, Timestamp};

/// GitHub allows 80 writes a minute and 500 an hour. A burst of 48, then one per 8 s, meets both.
const BURST_SIZE: i32 = 48;
const REFILL_INTERVAL: SignedDuration = SignedDuration::from_secs(8);
/// Writes reserved for rollbacks, so that a rollback does not wait behind a burst.
const ROLLBACK_RESERVE: i32 = 9;

/// Replacing a tree takes three GitHub API calls.
pub const WRITES_PER_TREE: i32 = 3;

/// A branch queue counts as growing for this long after each enqueue.
const DEBOUNCE_INTERVAL: SignedDuration = SignedDuration::from_millis(250);
const MAX_BATCH_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// The cost of an operation against a credential's write budget.
#[derive(Debug, Clone, Copy)]
pub struct WriteCost {
    pub count: i32,
    pub is_rollback: bool,
}

/// A budget is represented by `full_at`, the time at which it is full again. Returns the new
/// `full_at`, or the earliest retry time if the budget is insufficient.
pub fn consume_budget(
    full_at: Option<Timestamp>,
    cost: WriteCost,
    now: Timestamp,
) -> Result<Timestamp, Timestamp> {
    let full_at = full_at.map_or(now, |at| at.max(now)) + REFILL_INTERVAL * cost.count;
    let allowed_at = full_at
        - REFILL_INTERVAL
            * if cost.is_rollback { BURST_SIZE } else { BURST_SIZE - ROLLBACK_RESERVE };
    if allowed_at <= now { Ok(full_at) } else { Err(allowed_at) }
}

/// Returns the time until which a branch's writer waits for more promotions to batch. A single
/// queued promotion is not delayed.
pub fn get_batch_deadline(enqueue_times: &[Timestamp], now: Timestamp) -> Option<Timestamp> {
    let first = enqueue_times.iter().min()?;
    let last = enqueue_times.iter().max()?;
    let deadline = (*last + DEBOUNCE_INTERVAL).min(*first + MAX_BATCH_DELAY);
    (enqueue_times.len() > 1 && now < deadline).then_some(deadline)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_timestamp(millisecond: i64) -> Timestamp {
        Timestamp::from_millisecond(1_000_000_000 + millisecond).unwrap()
    }

    #[test]
    fn constant_demand_respects_github_limits() {
        for (count, is_rollback) in [(1, false), (1, true), (3, false), (6, true)] {
            let mut budget = None;
            let mut write_times = Vec::new();
            for now in (0..7_200_000).step_by(500) {
                while let Ok(full_at) =
                    consume_budget(budget, WriteCost { count, is_rollback }, to_timestamp(now))
                {
                    budget = Some(full_at);
                    write_times.extend(std::iter::repeat_n(now, count as usize));
                }
            }
            assert!(write_times.len() > 900);
            assert!(write_times.windows(81).all(|window| window[80] - window[0] > 60_000));
            assert!(write_times.windows(501).all(|window| window[500] - window[0] > 3_600_000));
        }
    }

    #[test]
    fn rollback_uses_reserve_of_exhausted_budget() {
        let mut budget = None;
        while let Ok(full_at) =
            consume_budget(budget, WriteCost { count: 1, is_rollback: false }, to_timestamp(0))
        {
            budget = Some(full_at);
        }
        assert_eq!(
            consume_budget(budget, WriteCost { count: 1, is_rollback: false }, to_timestamp(0)),
            Err(to_timestamp(8000))
        );
        assert!(
            consume_budget(budget, WriteCost { count: 6, is_rollback: true }, to_timestamp(0))
                .is_ok()
        );
    }

    #[test]
    fn batch_delay_is_bounded_and_needs_growing_queue() {
        let cases = [
            (vec![0], 0, None),
            (vec![0, 100], 100, Some(350)),
            (vec![0, 100], 350, None),
            (vec![0, 4900], 4900, Some(5000)),
            (vec![0, 5000], 5000, None),
        ];
        for (enqueue_times, now, deadline) in cases {
            let enqueue_times: Vec<_> = enqueue_times.into_iter().map(to_timestamp).collect();
            assert_eq!(
                get_batch_deadline(&enqueue_times, to_timestamp(now)),
                deadline.map(to_timestamp)
            );
        }
    }
}
