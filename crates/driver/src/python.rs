//! Reads the stack of the process's Python interpreter, if it has one, and gives it code to run.

use std::{
    ffi::{CStr, c_char, c_int, c_long, c_void},
    ptr::NonNull,
    sync::LazyLock,
};

type Pointer = NonNull<c_void>;

macro_rules! interface {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        struct Interface {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Interface {
            fn find() -> Option<Self> {
                // SAFETY: each function has this signature in every release from 3.10.
                unsafe {
                    Some(Self {$($name: {
                        let name = concat!(stringify!($name), "\0");
                        let found = NonNull::new(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()))?;
                        std::mem::transmute::<Pointer, unsafe extern "C" fn($($argument),*) $(-> $result)?>(found)
                    },)*})
                }
            }
        }
    };
}

interface! {
    Py_IsInitialized: fn() -> c_int;
    Py_DecRef: fn(Pointer);
    Py_AddPendingCall: fn(extern "C" fn(*const c_char) -> c_int, *const c_char) -> c_int;
    Py_CompileString: fn(*const c_char, *const c_char, c_int) -> Option<Pointer>;
    PyImport_ExecCodeModule: fn(*const c_char, Pointer) -> Option<Pointer>;
    PyGILState_GetThisThreadState: fn() -> Option<Pointer>;
    PyGILState_Ensure: fn() -> c_int;
    PyGILState_Release: fn(c_int);
    PyErr_Occurred: fn() -> Option<Pointer>;
    PyErr_Clear: fn();
    PyThreadState_GetFrame: fn(Pointer) -> Option<Pointer>;
    PyFrame_GetBack: fn(Pointer) -> Option<Pointer>;
    PyObject_GetAttrString: fn(Pointer, *const c_char) -> Option<Pointer>;
    PyMapping_GetItemString: fn(Pointer, *const c_char) -> Option<Pointer>;
    PyUnicode_AsUTF8: fn(Pointer) -> *const c_char;
    PyLong_AsLong: fn(Pointer) -> c_long;
}

static INTERFACE: LazyLock<Option<Interface>> = LazyLock::new(Interface::find);

/// A reference of our own, which lives only while the interpreter's lock is held.
struct Object(Pointer, &'static Interface);

impl Object {
    fn attribute(&self, name: &CStr) -> Option<Self> {
        // SAFETY: the object is alive, and the lock is held.
        Some(Self(unsafe { (self.1.PyObject_GetAttrString)(self.0, name.as_ptr()) }?, self.1))
    }

    fn item(&self, key: &CStr) -> Option<Self> {
        // SAFETY: as above.
        Some(Self(unsafe { (self.1.PyMapping_GetItemString)(self.0, key.as_ptr()) }?, self.1))
    }

    /// Of a code object.
    fn file(&self) -> Option<String> {
        let name = self.attribute(c"co_filename")?;
        // SAFETY: as above. The text lives as long as its object.
        unsafe {
            let text = (self.1.PyUnicode_AsUTF8)(name.0);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        unsafe { (self.1.Py_DecRef)(self.0) }
    }
}

/// The first answer for a frame and its file, from the innermost outwards. No lock of CUDA's may be held.
fn search_frames<T>(answer: impl Fn(&Object, &str) -> Option<T>) -> Option<T> {
    let python = INTERFACE.as_ref()?;
    // SAFETY: the interpreter is running and knows this thread, and every object is dropped before its lock is.
    unsafe {
        let thread = ((python.Py_IsInitialized)() != 0).then(|| (python.PyGILState_GetThisThreadState)())??;
        let state = (python.PyGILState_Ensure)();
        let mut found = None;
        if (python.PyErr_Occurred)().is_none() {
            let mut next = (python.PyThreadState_GetFrame)(thread);
            while let Some(frame) = next.map(|frame| Object(frame, python)) {
                found = frame.attribute(c"f_code").and_then(|code| answer(&frame, &code.file()?));
                (python.PyErr_Clear)();
                next = found.is_none().then(|| (python.PyFrame_GetBack)(frame.0)).flatten();
            }
        }
        (python.PyGILState_Release)(state);
        found
    }
}

/// `train.py:12`, for the innermost line that is not PyTorch's or Triton's.
pub fn users_line() -> Option<String> {
    search_frames(|frame, file| {
        if file.contains("/torch/") || file.contains("/triton/") {
            return None;
        }
        let line = frame.attribute(c"f_lineno")?;
        // SAFETY: the object is alive, and the lock is held.
        let line = unsafe { (line.1.PyLong_AsLong)(line.0) };
        Some(format!("{}:{line}", file.rsplit('/').next()?))
    })
}

/// The file of the Triton kernel that is being launched.
pub fn triton_file() -> Option<String> {
    search_frames(|frame, file| {
        let locals = file.ends_with("/triton/runtime/jit.py").then(|| frame.attribute(c"f_locals"))??;
        locals.item(c"self")?.attribute(c"fn")?.attribute(c"__code__")?.file()
    })
}

/// Has the main thread run the source as a module of its own, so that the caller needs no lock.
pub fn run_soon(source: &'static CStr) {
    extern "C" fn run(source: *const c_char) -> c_int {
        const FILE_INPUT: c_int = 257;
        let Some(python) = INTERFACE.as_ref() else { return 0 };
        let name = c"_lltm_emulate".as_ptr();
        // SAFETY: the interpreter calls this with its lock held, and the source is static.
        unsafe {
            if let Some(code) = (python.Py_CompileString)(source, name, FILE_INPUT).map(|code| Object(code, python)) {
                drop((python.PyImport_ExecCodeModule)(name, code.0).map(|module| Object(module, python)));
            }
            // An error, such as a Ctrl-C in the meantime, is raised in the user's code.
            -c_int::from((python.PyErr_Occurred)().is_some())
        }
    }
    // SAFETY: neither call needs the lock, and the second is made only while the interpreter runs.
    unsafe {
        if let Some(python) = INTERFACE.as_ref().filter(|python| (python.Py_IsInitialized)() != 0) {
            (python.Py_AddPendingCall)(run, source.as_ptr());
        }
    }
}
