//! NumPy's archives: stored or compressed, in either memory order and either byte order.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
    path::Path,
};

use npyz::{DType, NpyHeader, Order};
use tch::{Kind, Tensor};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::FileOptions};

use super::{Raw, Selection, byte_count, from_bytes};
use crate::memory;

pub fn read(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Selection, String> {
    let file = BufReader::new(File::open(path).map_err(|cause| cause.to_string())?);
    let damaged = |cause| format!("cut off, or not a NumPy .npz archive ({cause})");
    let mut archive = ZipArchive::new(file).map_err(damaged)?;
    let mut selection = Selection::default();
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(damaged)?;
        let name = entry.name().strip_suffix(".npy").unwrap_or(entry.name()).to_owned();
        if wanted(&name) {
            let tensor = read_array(entry).map_err(|cause| format!("`{name}`: {cause}"))?;
            selection.tensors.insert(name, tensor);
        } else {
            selection.others.push(name);
        }
    }
    Ok(selection)
}

fn read_array(mut entry: impl Read) -> Result<Tensor, String> {
    let header = NpyHeader::from_reader(&mut entry).map_err(|cause| format!("bad array header ({cause})"))?;
    let code = match header.dtype() {
        DType::Plain(code) => code.to_string(),
        other => other.descr(),
    };
    let kind = match code.get(1..) {
        Some("f2") => Kind::Half,
        Some("f4") => Kind::Float,
        Some("f8") => Kind::Double,
        Some("i4") => Kind::Int,
        Some("i8") => Kind::Int64,
        Some("b1") => Kind::Bool,
        _ => return Err(format!("its dtype is {code}; expected float32 or float64")),
    };
    let length = byte_count(header.shape(), kind);
    memory::require("it", 3.0 * length, memory::available()).map_err(|cause| cause.to_string())?;
    let mut bytes = Vec::new();
    // Asking for one byte more reaches the end of the entry, where its checksum is tested.
    entry.take(length as u64 + 1).read_to_end(&mut bytes).map_err(|cause| format!("it is damaged ({cause})"))?;
    if code.starts_with('>') {
        bytes.chunks_exact_mut(kind.elt_size_in_bytes()).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::C {
        return from_bytes(&bytes, header.shape(), kind);
    }
    let reversed: Vec<u64> = header.shape().iter().rev().copied().collect();
    let axes: Vec<i64> = (0..reversed.len() as i64).rev().collect();
    from_bytes(&bytes, &reversed, kind)?.f_permute(axes).map_err(|cause| cause.to_string())
}

pub fn write(file: impl Write + Seek, tensors: &[Raw]) -> io::Result<()> {
    let mut archive = ZipWriter::new(file);
    for tensor in tensors {
        let options = FileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
        archive.start_file(format!("{}.npy", tensor.name), options)?;
        let shape: Vec<u64> = tensor.shape.iter().map(|&size| size as u64).collect();
        match tensor.kind {
            Kind::Float => write_array(&mut archive, &shape, &tensor.bytes, f32::from_le_bytes),
            Kind::Double => write_array(&mut archive, &shape, &tensor.bytes, f64::from_le_bytes),
            Kind::Int => write_array(&mut archive, &shape, &tensor.bytes, i32::from_le_bytes),
            Kind::Int64 => write_array(&mut archive, &shape, &tensor.bytes, i64::from_le_bytes),
            Kind::Bool => write_array(&mut archive, &shape, &tensor.bytes, |[byte]| byte != 0),
            other => Err(io::Error::other(format!("`{}` is {other:?}; use a .safetensors file", tensor.name))),
        }?;
    }
    archive.finish().map(drop).map_err(io::Error::from)
}

fn write_array<T: npyz::AutoSerialize, const N: usize>(
    file: impl Write,
    shape: &[u64],
    bytes: &[u8],
    decode: fn([u8; N]) -> T,
) -> io::Result<()> {
    use npyz::WriterBuilder;
    let mut array = npyz::WriteOptions::new().default_dtype().shape(shape).writer(file).begin_nd()?;
    array.extend(bytes.as_chunks().0.iter().copied().map(decode))?;
    array.finish()
}
