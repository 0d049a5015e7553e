// Host memory under a copy that the host has not waited for. Call these without the state lock.
#pragma once

#include "faults.h"

namespace rankwise {

// Called with true when the first copy starts and with false when the last has ended.
void set_copy_watcher(void (*watch)(bool));

std::optional<Fault> track_copy(const c10::TensorImpl& host, const Use& use);
// The fault, if a copy on `stream` that the host does wait for conflicts with one that it did not.
std::optional<Fault> check_blocking_copy(const c10::TensorImpl& host, bool writes, c10::Stream stream,
                                         Site site);
void retire_finished_copies();

bool is_under_copy(const c10::TensorImpl& host);
void check_host_access(const c10::TensorImpl& host, const char* op, bool writes);
// The tensor's memory is handed to Python, which may read it now, as tolist() does, or only after a wait.
void check_host_export(const c10::TensorImpl& host);

}  // namespace rankwise
