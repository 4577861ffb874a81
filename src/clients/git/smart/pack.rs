//! Packs, read and written in memory. Every size is checked before it is allocated.

use std::{collections::HashMap, io::Write};

use flate2::{Compression, Decompress, FlushDecompress, Status, write::ZlibEncoder};

use crate::{
    clients::{
        git::object::{Kind, MAX_OBJECT_BYTES, Object, Oid, build_malformed_error, compute_sha1},
        http::build_size_limit_error,
    },
    model::OperationError,
};

/// The limit on the unpacked size of the objects that one operation holds.
pub const MAX_UNPACKED_BYTES: usize = 64 << 20;
const SIGNATURE: &[u8] = b"PACK\0\0\0\x02";

pub fn build_unpack_limit_error() -> OperationError {
    build_size_limit_error("the unpacked repository data", MAX_UNPACKED_BYTES)
}

fn build_malformed_pack_error() -> OperationError {
    build_malformed_error("pack")
}

pub fn encode_pack(objects: &[Object]) -> Vec<u8> {
    let mut pack = [SIGNATURE, &(objects.len() as u32).to_be_bytes()].concat();
    for object in objects {
        let mut byte = (object.kind as u8) << 4 | (object.data.len() & 15) as u8;
        let mut size = object.data.len() >> 4;
        while size > 0 {
            pack.push(byte | 0x80);
            byte = (size & 0x7f) as u8;
            size >>= 7;
        }
        pack.push(byte);
        let mut encoder = ZlibEncoder::new(&mut pack, Compression::fast());
        encoder
            .write_all(&object.data)
            .and_then(|()| encoder.try_finish())
            .expect("writing to a Vec cannot fail");
    }
    pack.extend(compute_sha1(&[&pack]));
    pack
}

/// How a delta refers to its base object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum DeltaBase {
    Offset(usize),
    Id(Oid),
}

/// Reads a pack whose deltas refer only to objects inside it.
pub fn decode_pack(pack: &[u8]) -> Result<Vec<Object>, OperationError> {
    let (body, checksum) = pack.split_last_chunk().ok_or_else(build_malformed_pack_error)?;
    let mut reader = PackReader(body);
    if compute_sha1(&[body]) != *checksum || reader.read_bytes(SIGNATURE.len())? != SIGNATURE {
        return Err(build_malformed_pack_error());
    }
    let mut budget = MemoryBudget(MAX_UNPACKED_BYTES);
    let mut inflater = Decompress::new(true);
    let mut resolved = Vec::new();
    let mut deltas: HashMap<DeltaBase, Vec<(usize, Vec<u8>)>> = HashMap::new();
    for _ in 0..u32::from_be_bytes(reader.read_array()?) {
        let offset = body.len() - reader.0.len();
        let first_byte = reader.read_byte()?;
        let high_bits = if first_byte & 0x80 == 0 { 0 } else { reader.read_size()? };
        let size = budget.reserve(high_bits.saturating_mul(16) | usize::from(first_byte & 15))?;
        let kind_or_base = match first_byte >> 4 & 7 {
            1 => Ok(Kind::Commit),
            2 => Ok(Kind::Tree),
            3 => Ok(Kind::Blob),
            4 => Ok(Kind::Tag),
            6 => Err(DeltaBase::Offset(
                offset
                    .checked_sub(reader.read_base_distance()?)
                    .ok_or_else(build_malformed_pack_error)?,
            )),
            7 => Err(DeltaBase::Id(Oid(reader.read_array()?))),
            _ => return Err(build_malformed_pack_error()),
        };
        let data = reader.inflate(&mut inflater, size)?;
        match kind_or_base {
            Ok(kind) => resolved.push((offset, Object::new(kind, data))),
            Err(base) => deltas.entry(base).or_default().push((offset, data)),
        }
    }
    let mut objects = Vec::with_capacity(resolved.len());
    while let Some((offset, base)) = resolved.pop() {
        let base_keys = [DeltaBase::Offset(offset), DeltaBase::Id(base.id)];
        for (offset, delta) in
            base_keys.iter().filter_map(|base_key| deltas.remove(base_key)).flatten()
        {
            resolved.push((
                offset,
                Object::new(base.kind, apply_delta(&base.data, &delta, &mut budget)?),
            ));
        }
        objects.push(base);
    }
    if deltas.is_empty() && reader.0.is_empty() {
        Ok(objects)
    } else {
        Err(build_malformed_pack_error())
    }
}

fn apply_delta(
    base: &[u8],
    delta: &[u8],
    budget: &mut MemoryBudget,
) -> Result<Vec<u8>, OperationError> {
    let mut reader = PackReader(delta);
    if reader.read_size()? != base.len() {
        return Err(build_malformed_pack_error());
    }
    let size = budget.reserve(reader.read_size()?)?;
    let mut result = Vec::with_capacity(size);
    while !reader.0.is_empty() {
        let chunk = match reader.read_byte()? {
            0 => return Err(build_malformed_pack_error()),
            length @ ..0x80 => reader.read_bytes(length.into())?,
            copy => {
                let start = reader.read_sparse_integer(copy & 15)?;
                let length =
                    Some(reader.read_sparse_integer(copy >> 4 & 7)?).filter(|&length| length > 0);
                let chunk = base.get(start..).and_then(|b| b.get(..length.unwrap_or(0x10000)));
                chunk.ok_or_else(build_malformed_pack_error)?
            }
        };
        if result.len() + chunk.len() > size {
            return Err(build_malformed_pack_error());
        }
        result.extend_from_slice(chunk);
    }
    if result.len() == size { Ok(result) } else { Err(build_malformed_pack_error()) }
}

struct MemoryBudget(usize);

impl MemoryBudget {
    /// Counted per entry, so that millions of empty entries also exceed the budget.
    const ENTRY_OVERHEAD_BYTES: usize = 128;

    fn reserve(&mut self, size: usize) -> Result<usize, OperationError> {
        if size > MAX_OBJECT_BYTES {
            return Err(build_size_limit_error("a file in the repository", MAX_OBJECT_BYTES));
        }
        self.0 = self
            .0
            .checked_sub(size + Self::ENTRY_OVERHEAD_BYTES)
            .ok_or_else(build_unpack_limit_error)?;
        Ok(size)
    }
}

struct PackReader<'a>(&'a [u8]);

impl<'a> PackReader<'a> {
    fn read_bytes(&mut self, length: usize) -> Result<&'a [u8], OperationError> {
        self.0.split_off(..length).ok_or_else(build_malformed_pack_error)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], OperationError> {
        self.read_bytes(N)?.try_into().map_err(|_| build_malformed_pack_error())
    }

    fn read_byte(&mut self) -> Result<u8, OperationError> {
        Ok(self.read_bytes(1)?[0])
    }

    /// Reads a varint: seven bits per byte, least significant first.
    fn read_size(&mut self) -> Result<usize, OperationError> {
        let mut size = 0;
        for shift in (0..usize::BITS - 7).step_by(7) {
            let byte = self.read_byte()?;
            size |= usize::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(size);
            }
        }
        Err(build_malformed_pack_error())
    }

    /// Reads seven bits per byte, most significant first, adding one per continuation byte.
    fn read_base_distance(&mut self) -> Result<usize, OperationError> {
        let mut byte = self.read_byte()?;
        let mut distance = usize::from(byte & 0x7f);
        while byte & 0x80 != 0 {
            byte = self.read_byte()?;
            distance = distance.saturating_add(1).saturating_mul(128) | usize::from(byte & 0x7f);
        }
        Ok(distance)
    }

    /// Reads a little-endian integer of which only the bytes flagged in `byte_mask` are stored.
    fn read_sparse_integer(&mut self, byte_mask: u8) -> Result<usize, OperationError> {
        let mut byte_indexes = (0..4).filter(|byte_index| byte_mask >> byte_index & 1 == 1);
        byte_indexes.try_fold(0, |number, byte_index| {
            Ok(number | usize::from(self.read_byte()?) << (8 * byte_index))
        })
    }

    fn inflate(
        &mut self,
        inflater: &mut Decompress,
        size: usize,
    ) -> Result<Vec<u8>, OperationError> {
        inflater.reset(true);
        // The spare byte lets the inflater reach the end of an empty stream.
        let mut data = Vec::with_capacity(size + 1);
        match inflater.decompress_vec(self.0, &mut data, FlushDecompress::Finish) {
            Ok(Status::StreamEnd) if data.len() == size => {
                self.read_bytes(inflater.total_in() as usize)?;
                Ok(data)
            }
            _ => Err(build_malformed_pack_error()),
        }
    }
}
