# LIVE1: the Y (BT.601) of 29 photos, as baseline JPEG. Papers print quality 10, 20, 30 and 40.
# With no weights it scores the input: crwkv-sr test -opt live1 -m FILE --force_yml datasets:test:degradation:quality=40
name: live1
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: LIVE1
    type: RestorationDataset
    dataroot_gt: datasets/LIVE1
    color: y8
    degradation: {type: jpeg, quality: 10}

path:
  pretrain_network_g: ~

val:
  baseline: true
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0}
