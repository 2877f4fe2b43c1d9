//! Pointers that a C caller passes. They can be made in no other way, so their methods rest on the caller's promise
//! that each is null or valid.

use std::ffi::{CStr, c_char};

use super::status::{Result, Status};

#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result {
        if self.0.is_null() {
            return Err(Status::InvalidValue);
        }
        // SAFETY: the caller gave room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn set_if_wanted(&self, value: T) {
        let _ = self.set(value);
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn get(&self) -> Result<T>
    where
        T: Copy,
    {
        In(self.0.cast_const()).get()
    }

    /// # Safety
    /// The caller's buffer must hold a `U` at this index.
    pub unsafe fn element<U>(&self, index: usize) -> Out<U> {
        Out(if self.0.is_null() { std::ptr::null_mut() } else { self.0.cast::<U>().wrapping_add(index) })
    }
}

impl Out<c_char> {
    /// `capacity` is the one that came with the pointer. Longer text is cut.
    pub fn set_text(&self, text: &str, capacity: i32) -> Result {
        let room = usize::try_from(capacity).ok().and_then(|bytes| bytes.checked_sub(1)).ok_or(Status::InvalidValue)?;
        // SAFETY: the text and its final zero are within the capacity.
        let put = |(index, byte)| unsafe { self.element::<u8>(index) }.set(byte);
        text.bytes().take(room).chain([0]).enumerate().try_for_each(put)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(&self) -> Result<T> {
        self.at(0)
    }

    /// `index` is below a length that the caller gave, or that the call's documentation fixes.
    pub fn at(&self, index: usize) -> Result<T> {
        if self.0.is_null() {
            return Err(Status::InvalidValue);
        }
        // SAFETY: as above.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// `length` is as `index` is for [`at`](Self::at).
    pub fn slice(&self, length: usize) -> Result<&[T]> {
        match length {
            0 => Ok(&[]),
            _ if self.0.is_null() || !self.0.is_aligned() => Err(Status::InvalidValue),
            // SAFETY: as above.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, length) }),
        }
    }

    pub fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }

    /// The pointer that is so many elements further on.
    pub fn after(&self, count: usize) -> Self {
        Self(self.0.wrapping_add(count))
    }

    /// # Safety
    /// The call must be one that may write there.
    pub unsafe fn writable(&self) -> Out<T> {
        Out(self.0.cast_mut())
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }
}

impl In<u8> {
    pub fn c_string(&self) -> Result<&CStr> {
        self.get()?;
        // SAFETY: it is not null, and the caller ended it with a zero.
        Ok(unsafe { CStr::from_ptr(self.0.cast()) })
    }

    pub fn text(&self) -> Result<&str> {
        self.c_string()?.to_str().map_err(|_| Status::InvalidValue)
    }
}

// SAFETY: what it points to is only read. Those that are kept point into a loaded program, until it unregisters them.
unsafe impl<T> Send for In<T> {}
