//! Samples faults and latencies.

use fastrand::Rng;
use jiff::SignedDuration;

use crate::harness::calls::{Call, Failure, Service};

/// Probabilities, in thousandths.
#[derive(Debug, Clone, Copy, Default)]
pub struct FaultRates {
    table: u32,
    queue: u32,
    git: u32,
    argocd: u32,
    registry: u32,
    worker_kills: u32,
    worker_stalls: u32,
    stale_index: u32,
}

/// The outcome of one external call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CallOutcome {
    Succeeded,
    Failed(Failure, EffectTiming),
    /// The worker is killed while the call is in flight.
    WorkerKilled(EffectTiming),
}

/// When a failed or interrupted call takes effect.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EffectTiming {
    Never,
    Immediate,
    Late,
}

pub fn sample_millis(rng: &mut Rng, range: std::ops::Range<i64>) -> SignedDuration {
    SignedDuration::from_millis(rng.i64(range))
}

fn sample_bool(rng: &mut Rng, per_mille: u32) -> bool {
    rng.u32(..1000) < per_mille
}

impl FaultRates {
    /// Each rate is zero in half of the fault phases, so that faults are also tested in isolation.
    pub fn new_random(rng: &mut Rng) -> Self {
        let mut sample_rate =
            |max_rate: u32| if rng.bool() { rng.u32(max_rate / 4..max_rate) } else { 0 };
        Self {
            table: sample_rate(60),
            queue: sample_rate(200),
            git: sample_rate(400),
            argocd: sample_rate(300),
            registry: sample_rate(300),
            worker_kills: sample_rate(12),
            worker_stalls: sample_rate(12),
            stale_index: sample_rate(700),
        }
    }

    pub fn sample_outcome(&self, call: &Call, rng: &mut Rng) -> CallOutcome {
        let timings = [EffectTiming::Never, EffectTiming::Immediate, EffectTiming::Late];
        let timing = if call.is_write { rng.choice(timings).unwrap() } else { EffectTiming::Never };
        // Kills matter most at the few calls that write to Git or Argo CD.
        if sample_bool(rng, self.worker_kills * if call.is_http() { 10 } else { 1 }) {
            return CallOutcome::WorkerKilled(timing);
        }
        match self.sample_failure(call.service, rng) {
            None => CallOutcome::Succeeded,
            Some(failure @ (Failure::Outage | Failure::ServerError)) => {
                CallOutcome::Failed(failure, timing)
            }
            Some(failure) => CallOutcome::Failed(failure, EffectTiming::Never),
        }
    }

    pub fn sample_failure(&self, service: Service, rng: &mut Rng) -> Option<Failure> {
        let per_mille = match service {
            Service::Table => self.table,
            Service::Queue => self.queue,
            Service::Git => self.git,
            Service::ArgoCd => self.argocd,
            Service::Registry => self.registry,
        };
        let failures =
            [Failure::Outage, Failure::ServerError, Failure::Throttled, Failure::Conflict];
        rng.choice(failures).filter(|_| sample_bool(rng, per_mille))
    }

    /// The delay before a worker's next step. A stall can exceed its timeout, and so its lease.
    pub fn sample_latency(&self, rng: &mut Rng) -> SignedDuration {
        match (sample_bool(rng, self.worker_stalls), sample_bool(rng, 80)) {
            (true, _) => sample_millis(rng, 5_000..200_000),
            (_, true) => sample_millis(rng, 200..3_000),
            _ => sample_millis(rng, 1..60),
        }
    }

    /// The delay of each copy of a message after its due time. There may be zero to two copies.
    pub fn sample_delivery_delays(&self, rng: &mut Rng) -> Vec<SignedDuration> {
        let copy_count = if sample_bool(rng, self.queue * 2) { rng.usize(..3) } else { 1 };
        let mut delay = || {
            let max_delay_ms = if sample_bool(rng, self.queue) { 90_000 } else { 300 };
            sample_millis(rng, 0..max_delay_ms)
        };
        (0..copy_count).map(|_| delay()).collect()
    }

    pub fn is_index_stale(&self, rng: &mut Rng) -> bool {
        sample_bool(rng, self.stale_index)
    }
}
