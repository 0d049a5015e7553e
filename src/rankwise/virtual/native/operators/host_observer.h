// Watches the user's CPU operators, but only while a copy to or from the host is unfinished.
#pragma once

namespace rankwise {

void register_host_observer();

}  // namespace rankwise
