#pragma once

int serve(int channel, int vsock_listener, int stream_listener);
