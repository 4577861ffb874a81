//! The objects that one operation needs, taken from the cache or fetched in as few requests as
//! the server allows. A session retains them even if the cache evicts them.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;

use super::{
    SmartHttp,
    cache::MAX_CACHED_BYTES,
    pack::{MAX_UNPACKED_BYTES, build_unpack_limit_error},
    transport::{FetchResult, MAX_PACK_BYTES},
    wire::{FetchRequest, ObjectFilter},
};
use crate::{
    clients::git::object::{
        Commit, Kind, Node, Object, Oid, Tree, build_commit_not_found_error, build_malformed_error,
    },
    model::OperationError,
};

/// The maximum number of new commits that `prefetch_new_commits` fetches.
const PREFETCH_DEPTH: usize = 20;
/// History depths to search if the server serves only commits that a ref points to.
const SEARCH_DEPTHS: [usize; 2] = [16, 1000];

pub struct Session<'a> {
    remote: &'a SmartHttp,
    objects: HashMap<Oid, Object>,
    total_bytes: usize,
    parsed_trees: HashMap<Oid, Arc<Tree>>,
    /// The commits whose trees are being read.
    opened_commits: Vec<Oid>,
}

impl<'a> Session<'a> {
    pub fn new(remote: &'a SmartHttp) -> Self {
        Self {
            remote,
            objects: HashMap::new(),
            total_bytes: 0,
            parsed_trees: HashMap::new(),
            opened_commits: Vec::new(),
        }
    }

    /// Fetches the commits and trees between `from` and `to` in one request, instead of one per
    /// directory level. It is an optimization, so a rejection or an oversized response is ignored.
    pub async fn prefetch_new_commits(&mut self, from: Oid, to: Oid) -> Result<(), OperationError> {
        if self.has_object(to)
            || !self.has_object(from)
            || self.remote.requires_full_fetch.load(Relaxed)
        {
            return Ok(());
        }
        let depth = Some(PREFETCH_DEPTH);
        let request = FetchRequest {
            wants: vec![to],
            have: Some(from),
            depth,
            filter: ObjectFilter::NoBlobs,
        };
        match self.remote.transport.fetch(&request, MAX_CACHED_BYTES).await {
            Ok(Some(fetched)) => self.retain_objects(&fetched.objects),
            Err(error) if error.is_transient() => Err(error),
            _ => Ok(()),
        }
    }

    /// Fetches the commits, which must exist, so that their trees can be read.
    pub async fn open_commits(
        &mut self,
        commits: &[Oid],
        filter: ObjectFilter,
    ) -> Result<(), OperationError> {
        self.opened_commits.extend(commits);
        let filter = if self.remote.requires_full_fetch.load(Relaxed) {
            ObjectFilter::Unfiltered
        } else {
            filter
        };
        let missing = self.filter_missing(commits.iter().copied());
        self.fetch_snapshots(missing, filter).await
    }

    /// Fetches, in one batch, the trees and blobs in `nodes` that are not cached.
    pub async fn load_nodes(&mut self, mut nodes: Vec<Node>) -> Result<(), OperationError> {
        nodes.retain(|node| node.mode.to_object_kind() != Kind::Commit);
        let wants = self.filter_missing(nodes.iter().map(|node| node.id));
        if wants.is_empty() {
            return Ok(());
        }
        if !self.remote.requires_full_fetch.load(Relaxed) {
            let request =
                FetchRequest { wants, have: None, depth: None, filter: ObjectFilter::CommitsOnly };
            if let Some(fetched) = self.remote.transport.fetch(&request, MAX_PACK_BYTES).await? {
                self.retain_objects(&fetched.objects)?;
            }
            if self.filter_missing(request.wants).is_empty() {
                return Ok(());
            }
        }
        self.fetch_snapshots(self.opened_commits.clone(), ObjectFilter::Unfiltered).await?;
        self.remote.requires_full_fetch.store(true, Relaxed);
        Ok(())
    }

    /// Fetches the commits without their history.
    pub async fn fetch_snapshots(
        &mut self,
        commits: Vec<Oid>,
        filter: ObjectFilter,
    ) -> Result<(), OperationError> {
        let build_request = |wants| FetchRequest { wants, have: None, depth: Some(1), filter };
        if commits.len() > 1
            && let Some(fetched) =
                self.remote.transport.fetch(&build_request(commits.clone()), MAX_PACK_BYTES).await?
        {
            return self.retain_objects(&fetched.objects);
        }
        for id in commits {
            self.fetch_commit(id, None, 1, filter)
                .await?
                .ok_or_else(|| build_commit_not_found_error(id))?;
        }
        Ok(())
    }

    /// Fetches a commit and its ancestors to `depth`, through a ref if the server requires it.
    /// `None` means that there is no such commit.
    pub async fn fetch_commit(
        &mut self,
        id: Oid,
        have: Option<Oid>,
        depth: usize,
        filter: ObjectFilter,
    ) -> Result<Option<FetchResult>, OperationError> {
        let transport = &self.remote.transport;
        let build_request =
            |want, depth| FetchRequest { wants: vec![want], have, depth: Some(depth), filter };
        let mut fetched = transport.fetch(&build_request(id, depth), MAX_PACK_BYTES).await?;
        if fetched.is_none()
            && let Some((tip, distance)) = self.find_containing_ref(id).await?
        {
            let fetched_via_ref =
                transport.fetch(&build_request(tip, depth + distance), MAX_PACK_BYTES).await?;
            fetched = Some(fetched_via_ref.ok_or_else(build_refs_moved_error)?);
        }
        if let Some(fetched) = &fetched {
            self.retain_objects(&fetched.objects)?;
        }
        Ok(fetched)
    }

    /// Returns the nearest branch head that has `id` in its history, and its distance to `id`.
    async fn find_containing_ref(&self, id: Oid) -> Result<Option<(Oid, usize)>, OperationError> {
        let transport = &self.remote.transport;
        let listing = transport.list_refs(&["refs/heads/".to_owned()]).await?;
        let heads = listing.refs.iter().filter(|(name, _)| name.starts_with("refs/heads/"));
        let tips: BTreeSet<_> = heads.map(|(_, &tip)| tip).collect();
        for depth in SEARCH_DEPTHS.into_iter().filter(|_| !tips.is_empty()) {
            let wants = tips.iter().copied().collect();
            let request = FetchRequest {
                wants,
                have: None,
                depth: Some(depth),
                filter: ObjectFilter::CommitsOnly,
            };
            let fetched = transport
                .fetch(&request, MAX_PACK_BYTES)
                .await?
                .ok_or_else(build_refs_moved_error)?;
            let mut unvisited = parse_commits(&fetched.objects)?;
            let mut queue: VecDeque<_> = tips.iter().map(|&tip| (tip, tip, 0)).collect();
            while let Some((next, tip, distance)) = queue.pop_front() {
                if next == id {
                    return Ok(Some((tip, distance)));
                }
                let parents = unvisited.remove(&next).into_iter().flat_map(|commit| commit.parents);
                queue.extend(parents.map(|parent| (parent, tip, distance + 1)));
            }
            if fetched.shallow.is_empty() {
                break;
            }
        }
        Ok(None)
    }

    fn retain_objects(&mut self, objects: &[Object]) -> Result<(), OperationError> {
        // For a large pack, objects are cached only when they are used.
        let is_cacheable =
            objects.iter().map(Object::estimate_memory_bytes).sum::<usize>() <= MAX_CACHED_BYTES;
        for object in objects {
            if is_cacheable {
                self.remote.cache_object(object);
            }
            if self.objects.insert(object.id, object.clone()).is_none() {
                self.total_bytes += object.estimate_memory_bytes();
            }
        }
        if self.total_bytes > MAX_UNPACKED_BYTES { Err(build_unpack_limit_error()) } else { Ok(()) }
    }

    pub fn has_object(&mut self, id: Oid) -> bool {
        if !self.objects.contains_key(&id) {
            self.objects.extend(self.remote.get_cached_object(id).map(|object| (id, object)));
        }
        self.objects.contains_key(&id)
    }

    fn filter_missing(&mut self, ids: impl IntoIterator<Item = Oid>) -> Vec<Oid> {
        let mut visited = HashSet::new();
        ids.into_iter().filter(|&id| visited.insert(id) && !self.has_object(id)).collect()
    }

    fn get_object_data(&self, id: Oid, kind: Kind) -> Result<Bytes, OperationError> {
        match self.objects.get(&id) {
            Some(object) if object.kind == kind => {
                self.remote.cache_object(object);
                Ok(object.data.clone())
            }
            Some(_) if kind == Kind::Commit => Err(build_commit_not_found_error(id)),
            _ => Err(OperationError::transient(format!(
                "the Git server did not send {} {id}",
                kind.name()
            ))),
        }
    }

    pub fn get_blob(&self, id: Oid) -> Result<Bytes, OperationError> {
        self.get_object_data(id, Kind::Blob)
    }

    pub fn get_commit(&self, id: Oid) -> Result<Commit, OperationError> {
        Commit::parse(&self.get_object_data(id, Kind::Commit)?)
            .ok_or_else(|| build_malformed_error("commit"))
    }

    pub fn get_tree(&mut self, id: Oid) -> Result<Arc<Tree>, OperationError> {
        if !self.parsed_trees.contains_key(&id) {
            let tree = Tree::parse(&self.get_object_data(id, Kind::Tree)?)
                .ok_or_else(|| build_malformed_error("tree"))?;
            self.parsed_trees.insert(id, Arc::new(tree));
        }
        Ok(self.parsed_trees[&id].clone())
    }
}

pub fn parse_commits(objects: &[Object]) -> Result<HashMap<Oid, Commit>, OperationError> {
    let commits = objects.iter().filter(|object| object.kind == Kind::Commit);
    let parsed = commits.map(|object| Some((object.id, Commit::parse(&object.data)?)));
    parsed.collect::<Option<_>>().ok_or_else(|| build_malformed_error("commit"))
}

fn build_refs_moved_error() -> OperationError {
    OperationError::transient("a branch moved while the repository was being read")
}
