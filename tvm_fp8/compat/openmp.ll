; TVMBackendParallelLaunch on the threads of the process's OpenMP runtime.

%job = type { ptr, ptr, i32 }  ; the task, its data, and whether any thread failed
%group = type { ptr, i32 }     ; TVMParallelGroupEnv: a barrier, which our kernels do not use, and the count

@threads = internal global i32 1
@kind = private constant [13 x i8] c"RuntimeError\00"
@message = private constant [33 x i8] c"a thread of a CPU kernel failed.\00"

declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define internal void @work(ptr %job) {
  %group = alloca %group
  %count = call i32 @omp_get_num_threads()
  %filled = insertvalue %group zeroinitializer, i32 %count, 1
  store %group %filled, ptr %group
  %task = load ptr, ptr %job
  %data.at = getelementptr %job, ptr %job, i32 0, i32 1
  %data = load ptr, ptr %data.at
  %number = call i32 @omp_get_thread_num()
  %status = call i32 %task(i32 %number, ptr %group, ptr %data)
  %status.at = getelementptr %job, ptr %job, i32 0, i32 2
  atomicrmw or ptr %status.at, i32 %status monotonic
  ret void
}

define internal i32 @launch(ptr %task, ptr %data, i32 %unused) {
  %job = alloca %job
  %with.task = insertvalue %job zeroinitializer, ptr %task, 0
  %filled = insertvalue %job %with.task, ptr %data, 1
  store %job %filled, ptr %job
  %count = load i32, ptr @threads
  call void @GOMP_parallel(ptr @work, ptr %job, i32 %count, i32 0)
  %status.at = getelementptr %job, ptr %job, i32 0, i32 2
  %status = load i32, ptr %status.at
  %is.fine = icmp eq i32 %status, 0
  br i1 %is.fine, label %fine, label %failed
fine:
  ret i32 0
failed:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @kind, ptr @message)
  ret i32 -1
}

; Takes the number of threads, and gives the address of `launch`. An FFI value is a type index, padding and 64 bits.
define i32 @__tvm_ffi_launcher(ptr %handle, ptr %args, i32 %count, ptr %result) {
  %threads.at = getelementptr i64, ptr %args, i32 1
  %threads = load i64, ptr %threads.at
  %narrow = trunc i64 %threads to i32
  store i32 %narrow, ptr @threads
  store i32 1, ptr %result
  %address.at = getelementptr i64, ptr %result, i32 1
  store ptr @launch, ptr %address.at
  ret i32 0
}
