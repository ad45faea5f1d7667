# A small OmniRWKVSR x2 that trains on a CPU in minutes, from any photos in datasets/train.
name: omnirwkvsr_small
model_type: RestorationModel
scale: 2 # for x4, also set network_g:upscale and double gt_size
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    dataroot_gt: datasets/train
    degradation: bicubic
    gt_size: 64 # a list varies it from batch to batch
    skip_small: true
    zoom: [1, 0.75, 0.5] # reduced copies are sharper, and are more data
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  # val: {name: held_out, type: RestorationDataset, dataroot_gt: datasets/val, degradation: bicubic}

network_g:
  type: OmniRWKVSR
  upscale: 2
  embed_dim: 32
  depths: [4]
  hidden_ratio: 2
  bicubic_base: true
  head_scale: 0.1

path:
  pretrain_network_g: ~

train:
  total_iter: 6000
  warmup_iter: 30
  optim_g: {type: Muon, lr: 4.0e-3}
  scheduler: {type: HoldDecayLR, hold: 0.3, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  grad_clip: 1.0
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 1000
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: scale, test_y_channel: true}

logger:
  print_freq: 200
  save_checkpoint_freq: 1000
  use_tb_logger: false
