//! Bounds work by an invocation's remaining time.

use jiff::SignedDuration;

/// Time reserved at the end of an invocation to record a timeout.
const CLEANUP_MARGIN: SignedDuration = SignedDuration::from_secs(3);
pub(super) async fn run_with_timeout<T>(
    time_left: SignedDuration,
    future: impl Future<Output = T>,
) -> Option<T> {
    let timeout = (time_left - CLEANUP_MARGIN).max(SignedDuration::ZERO);
    tokio::time::timeout(timeout.unsigned_abs(), future).await.ok()
}
