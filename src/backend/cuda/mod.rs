pub(crate) struct CudaBackend;
impl CudaBackend {
    pub fn gpu_count() -> crate::Result<usize> {
        Err(crate::Error::device("no NVIDIA driver: libcuda.so.1 cannot be loaded"))
    }
    pub fn open(_: i32, _: &crate::Config) -> crate::Result<super::cpu::CpuBackend> {
        unreachable!()
    }
}
